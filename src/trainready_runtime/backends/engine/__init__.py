"""The fast path for adapters: fused frozen matrices, a handwritten backward pass, and offloading."""
