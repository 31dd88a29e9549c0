"""What failures cost a real cluster, and whether its answers survive them."""
