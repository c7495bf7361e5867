"""Answers from the user's own files: reading them, indexing their passages, choosing some, and summarising."""
