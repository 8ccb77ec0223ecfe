"""Turns a candidate into a lock: pins torch and its vendor's packages to files, and resolves the rest."""
