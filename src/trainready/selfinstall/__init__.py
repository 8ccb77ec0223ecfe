"""The manager's own installation: its copies, its launcher, and the way out."""
