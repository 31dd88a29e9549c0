"""The autoscaler against every fixed split, on a load that swings between prompts and output."""
