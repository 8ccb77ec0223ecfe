"""Starts the runtime in an environment, and turns what it says, or how it dies, into evidence."""
