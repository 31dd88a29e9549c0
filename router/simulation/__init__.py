"""The real router core and real workers on fake engines, joined in memory on a virtual clock."""
