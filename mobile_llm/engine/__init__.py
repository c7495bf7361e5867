"""The LLM class and the one token generator under every interface."""
