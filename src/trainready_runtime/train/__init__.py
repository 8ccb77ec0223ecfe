"""Fine-tuning. `run.train` is the entry point."""
