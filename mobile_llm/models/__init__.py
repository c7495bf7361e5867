"""One file per GGUF architecture: a model file in, a plan of operations out."""
