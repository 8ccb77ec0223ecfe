"""Loads models, and describes their structure."""
