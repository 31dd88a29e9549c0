"""Changing the size and the roles of a running cluster."""
