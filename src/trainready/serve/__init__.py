"""`chat`, `serve` and `start`: a model behind llama-server."""
