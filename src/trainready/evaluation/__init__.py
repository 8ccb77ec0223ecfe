"""The manager's side of `eval`: its request, and the runtime that answers it."""
