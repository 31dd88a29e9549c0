"""Ray actors, settings, models and the command line."""
