"""Benchmarks of single parts of Baton. None starts Ray, and each module's docstring gives its method."""
