"""The manager's side of `export`."""
