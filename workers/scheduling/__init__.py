"""Who may hold memory and which tokens run now. Nothing here does I/O or reads a clock."""
