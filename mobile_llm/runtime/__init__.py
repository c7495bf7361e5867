"""Runs compiled graphs: on OpenCL devices, on CPU threads, or in NumPy."""
