"""Runs an OpenAI batch file: IN is read into a ledger, OUT is checked against it, and the rest is sent."""
