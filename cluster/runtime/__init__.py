"""Runs a deployment on Ray."""
