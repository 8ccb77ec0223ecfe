"""`export`, from the manager's side."""
