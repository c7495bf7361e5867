"""Run a plan of operations: on an OpenCL device, on CPU threads, or in NumPy."""
