"""A cluster's settings, and the files, variables and flags that they come from."""
