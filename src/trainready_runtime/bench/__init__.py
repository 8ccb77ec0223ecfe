"""Measures training speed on a random model: ours, plain transformers', and the hardware's limit."""
