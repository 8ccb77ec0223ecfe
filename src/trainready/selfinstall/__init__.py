"""Installs, updates and removes the manager itself, and its launcher."""
