"""GGUF language models on Android phones."""
