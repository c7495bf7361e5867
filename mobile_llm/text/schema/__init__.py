"""Decoding under a JSON schema: which tokens can still lead to a reply that validates."""

from mobile_llm.text.schema.automaton import can_write
from mobile_llm.text.schema.compiler import Schema
from mobile_llm.text.schema.constraint import Constraint, Vocabulary

__all__ = ["Constraint", "Schema", "Vocabulary", "can_write"]
