"""The jobs that the manager starts: JSON in, and JSON lines out."""
