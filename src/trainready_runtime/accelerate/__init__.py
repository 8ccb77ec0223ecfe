"""Runs the user's own PEFT model on the engine, inside their own training loop."""
