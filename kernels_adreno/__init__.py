"""Kernels for Qualcomm's Adreno GPUs."""
