"""What `mobile-llm bench` measures."""
