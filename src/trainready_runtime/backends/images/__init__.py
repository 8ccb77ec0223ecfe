"""Brings images to a model: prepares them ahead of time, runs the tower, and caches its features."""
