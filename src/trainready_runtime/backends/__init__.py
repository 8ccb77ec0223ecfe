"""The ways to compute a model: our engine, or transformers' own forward pass."""
