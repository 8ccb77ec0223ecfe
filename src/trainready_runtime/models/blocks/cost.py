"""What a block costs in memory and time. The planner adds these up."""

from __future__ import annotations

from dataclasses import dataclass

from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.image_attention import ImageAttention


@dataclass(frozen=True)
class Sizing:
    """The facts of a run that costs depend on."""

    itemsize: int  # bytes of an activation
    rank: int
    four_bit: bool
    longest: int  # tokens of the longest example
    attention: Attention  # the kernels that were chosen for it
    generated_length: int = 0  # tokens of a prompt with its completion
    triton: bool = True  # otherwise the PyTorch references run
    plain_experts: bool = False  # routed experts stay in 16 bits, even with `four_bit`
    image_attention: ImageAttention | None = None  # in a run with images whose tokens see each other


@dataclass(frozen=True)
class Cost:
    """Costs add with `+`, so a block's is the sum of its pieces'."""

    # Whatever the number of tokens:
    weights: int = 0  # frozen weights that a pass reads
    weight_bytes: int = 0
    scratch_bytes: int = 0  # those of them that cannot be read from the checkpoint again
    host_bytes: int = 0  # weights that always stay in host memory
    temporary_bytes: int = 0  # exist while the block runs, such as 16-bit copies of 4-bit weights

    # Bytes for each token:
    input_bytes: int = 0  # saved for backward even under gradient checkpointing
    saved_bytes: int = 0  # saved for backward unless the block is checkpointed
    resident_bytes: int = 0  # saved and never offloaded, such as a side tensor and its gradient
    working_bytes: int = 0  # temporaries at the peak of the block's backward pass

    # FLOPs for each token:
    matmul_flops: int = 0  # of the frozen matmuls, in either direction
    mixer_flops: int = 0  # of the rest of the forward pass; backward takes 2.5 times as many
    recompute_flops: int = 0  # what gradient checkpointing adds

    cache_bytes: int = 0  # for each row in generation

    def __add__(self, other: Cost) -> Cost:
        return Cost(**{name: value + getattr(other, name) for name, value in vars(self).items()})
