"""Reads what an environment holds, without importing any of it."""
