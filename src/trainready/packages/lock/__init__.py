"""Candidate to Lock: finds the planned torch, binds it and its vendor's packages, and resolves the rest."""
