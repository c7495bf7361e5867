"""OpenAI's API and a chat page, over one loaded model."""
