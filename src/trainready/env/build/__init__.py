"""Builds a generation from a lock."""
