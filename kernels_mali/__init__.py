"""Kernels for Arm's Mali GPUs."""
