"""Benchmarks of Baton, alone and side by side with llama-server. Run them with `scripts/benchmark`."""
