"""Tokenizers, chat templates and the streaming of replies."""
