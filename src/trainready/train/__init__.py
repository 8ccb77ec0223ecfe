"""Training runs, from the manager's side: their settings, folders and processes. Nothing here draws."""
