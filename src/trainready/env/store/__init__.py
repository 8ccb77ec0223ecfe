"""Stores environments as numbered generations, and deletes those that are no longer needed."""
