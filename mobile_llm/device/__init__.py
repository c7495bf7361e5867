"""Find the OpenCL driver, and describe the GPU, the CPU and the memory."""
