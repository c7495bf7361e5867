"""Speculative decoding: drafters guess the next tokens, and the model checks them all in one step.

A guess is accepted only if it is the token that sampling picks, so drafts change the speed and never the reply.
"""
