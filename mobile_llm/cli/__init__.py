"""The mobile-llm command: arguments in, text out."""
