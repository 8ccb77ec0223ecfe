"""Reads the user's data, applies the chat template, and tokenizes it with a loss mask."""
