"""The fast path for adapters: fused frozen matrices, a backward pass written by hand, and planned memory."""
