"""The OpenCL C that all devices share, and the generic and CPU kernel families."""
