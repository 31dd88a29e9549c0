"""Admission, placement, failover and the HTTP gateway."""
