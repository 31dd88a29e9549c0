"""The router's decisions. They take events and `now`, and do no I/O."""
