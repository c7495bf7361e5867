"""GGUF files, their tensor types, and the model store."""
