"""Verifies an environment by running the runtime in it, and records the outcome as evidence."""
