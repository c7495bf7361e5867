"""The self-check: no kernel serves a user before it has matched NumPy on this driver."""
