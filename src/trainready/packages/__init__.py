"""Finds, locks and downloads packages."""
