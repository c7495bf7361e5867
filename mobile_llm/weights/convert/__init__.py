"""Hugging Face checkpoints to GGUF, with NumPy alone."""
