"""Chooses the builds to install on a machine. All of it is pure functions."""
