"""Exports a trained model as safetensors or GGUF, and checks that the export computes the same."""
