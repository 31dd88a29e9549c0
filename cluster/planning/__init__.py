"""`baton plan`: measure a machine, simulate clusters of it, and find the smallest that will do."""
