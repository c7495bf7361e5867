"""Finds the fastest target by timing."""
