"""Chooses attention kernels by running them: a kernel that exists may still be wrong or slow on this GPU."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from warnings import catch_warnings, simplefilter

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from trainready_kernels.matmul import has_matrix_units
from trainready_runtime.core.devices import Compute, architecture, seconds_of
from trainready_runtime.ops.attention import MAX_FUSED_DIM, Attention, AttentionKernels, Heads, HeadShape
from trainready_runtime.ops.batches import continued, pack
from trainready_runtime.ops.slice_softmax import FusedScoreGradient, SliceSoftmax, TritonSoftmax

_TOLERANCE = 2.0**-5  # both sides round to 16 bits; attention to a wrong token is off by over 0.1
_CHECKED_LENGTHS, _CHECKED_WINDOW = (77, 3, 150), 20
_TIMED_TOKENS, _TIMED_SCORES_TOKENS = 4096, 2048
# FlashAttention's backward pass is slow at this size of head. The banded one stores a window's scores.
_BANDED_DIM, _LONGEST_BANDED_WINDOW = 256, 1024
_LONGEST_UNCHECKED = 2048  # where PyTorch's attention may keep all scores, as it does on Metal


def choose_attention(
    compute: Compute,
    shapes: Iterable[HeadShape],
    common_length: int | None = None,
    *,
    triton: bool,
    window: int | None = None,
    always_windowed: Collection[HeadShape] = (),
) -> Attention:
    """Autotunes each distinct shape of heads. `common_length` is the length that most examples have.

    `window` is the sliding window, if the model has one that some example exceeds. The shapes in
    `always_windowed` never attend without one.
    """
    if not compute.fused_attention or compute.device.type == "cpu":
        return Attention(AttentionKernels(compute.fused_attention))
    if compute.device.type != "cuda" or compute.dtype == torch.float32:
        return Attention(AttentionKernels(longest_fused=_LONGEST_UNCHECKED))
    without_cudnn = always_windowed if window and window < (common_length or 0) else ()
    tuned = {
        shape: _choose_kernels(compute, shape, None if shape in without_cudnn else common_length, triton)
        for shape in set(shapes)
    }
    if triton and window and window <= _LONGEST_BANDED_WINDOW:
        tuned = {shape: _with_banded_backward(compute, shape, own, window) for shape, own in tuned.items()}
    return Attention(tuned=tuned)


def _choose_kernels(
    compute: Compute, shape: HeadShape, common_length: int | None, triton: bool
) -> AttentionKernels:
    def is_right(kernels: AttentionKernels, window: int | None = None, sinks: bool = False) -> bool:
        case = _Case(compute, shape, _CHECKED_LENGTHS, window, sinks=sinks)
        return case.agrees(kernels, AttentionKernels(fused=False))

    if shape.dim > MAX_FUSED_DIM:
        return AttentionKernels(slice_softmax=_choose_softmax(compute, shape) if triton else SliceSoftmax)
    chosen = AttentionKernels(packed=True)
    if is_right(chosen):
        if is_right(windowed := replace(chosen, packed_windows=True), _CHECKED_WINDOW):
            chosen = windowed
        window = _CHECKED_WINDOW if chosen.packed_windows else None
        if is_right(with_sinks := replace(chosen, packed_sinks=True), window, sinks=True):
            chosen = with_sinks
    else:
        # Without a fused kernel for this head size, PyTorch would silently keep all scores.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]), catch_warnings():
            simplefilter("ignore")  # it warns of each kernel that it cannot use
            chosen = AttentionKernels(fused=is_right(AttentionKernels()))
    if triton and not chosen.packed_windows:  # some layers may need slices
        chosen = replace(chosen, slice_softmax=_choose_softmax(compute, shape))
    if common_length and chosen.fused and not torch.version.hip:
        length = min(common_length, _TIMED_TOKENS)
        case, cudnn = _Case(compute, shape, [length]), replace(chosen, cudnn_length=length)
        if case.agrees_and_is_faster(cudnn, chosen):
            chosen = replace(chosen, cudnn_length=common_length)
    return chosen


def _with_banded_backward(
    compute: Compute, shape: HeadShape, flash: AttentionKernels, window: int
) -> AttentionKernels:
    if (
        shape.dim != _BANDED_DIM
        or not flash.packed_windows
        or not has_matrix_units(architecture(compute.device))
    ):
        return flash
    banded = replace(flash, banded_window=window)
    case = _Case(compute, shape, [_TIMED_SCORES_TOKENS, *_CHECKED_LENGTHS], window)
    case.precompile(banded)
    return banded if case.agrees_and_is_faster(banded, flash) else flash


def _choose_softmax(compute: Compute, shape: HeadShape) -> type[SliceSoftmax]:
    """Returns the fastest softmax for slices among those that agree with PyTorch's."""
    from trainready_kernels import score_gradient

    def sliced(softmax: type[SliceSoftmax]) -> AttentionKernels:
        return AttentionKernels(fused=False, slice_softmax=softmax)

    checked = _Case(compute, shape, _CHECKED_LENGTHS, _CHECKED_WINDOW)
    plain, triton, fused = map(sliced, (SliceSoftmax, TritonSoftmax, FusedScoreGradient))
    matrix_units = has_matrix_units(architecture(compute.device))
    can_fuse = matrix_units and score_gradient.takes(compute.dtype, shape.dim)
    if can_fuse:
        checked.precompile(fused, triton)
    if not checked.agrees(triton, plain):
        return SliceSoftmax
    if not can_fuse or not checked.agrees(fused, plain):
        return TritonSoftmax
    timed = _Case(compute, shape, [_TIMED_SCORES_TOKENS])
    return FusedScoreGradient if timed.agrees_and_is_faster(fused, triton) else TritonSoftmax


def cudnn_suits_tower(compute: Compute, heads: int, dim: int, patches: int) -> bool:
    """Tests cuDNN's forward pass on the patches of one image, which all see each other."""
    if compute.device.type != "cuda" or torch.version.hip or compute.dtype == torch.float32 or not patches:
        return False
    generator = torch.Generator(compute.device).manual_seed(0)
    size = 1, patches, 3, heads, dim
    qkv = torch.randn(size, generator=generator, device=compute.device, dtype=compute.dtype)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    q, k = q.clone(), k.clone()  # as RoPE leaves them

    def attend(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v)

    cudnn, flash = partial(attend, SDPBackend.CUDNN_ATTENTION), partial(attend, SDPBackend.FLASH_ATTENTION)
    try:
        with catch_warnings():
            simplefilter("ignore")
            agrees = _is_close(cudnn(), flash())
    except RuntimeError:
        return False
    return agrees and seconds_of(cudnn, compute.device) < seconds_of(flash, compute.device)


def _is_close(tried: Tensor, trusted: Tensor) -> bool:
    return bool((tried - trusted).float().norm() <= _TOLERANCE * trusted.float().norm())


class _Case:
    """Random inputs on which kernels are compared and timed."""

    def __init__(
        self,
        compute: Compute,
        shape: HeadShape,
        lengths: Sequence[int],
        window: int | None = None,
        *,
        sinks: bool = False,
    ) -> None:
        generator = torch.Generator(compute.device).manual_seed(0)

        def noise(heads: int) -> Tensor:
            size = sum(lengths), heads, shape.dim
            return torch.randn(size, generator=generator, device=compute.device, dtype=compute.dtype)

        self.batch = pack([continued([0], [0] * length) for length in lengths]).to(compute.device)
        self.heads = Heads(0, shape.dim**-0.5, window)
        counts = [shape.query_heads, shape.kv_heads, shape.kv_heads]
        qkv = noise(sum(counts))  # one tensor, so that the strides are those of training
        self.inputs = [x.requires_grad_() for x in torch.split(qkv, counts, 1)]
        self.grad_out = noise(shape.query_heads)
        if sinks:  # about as large as all of a query's other scores together
            self.inputs.append((3 + noise(shape.query_heads)[0, :, 0]).requires_grad_())

    def run(self, kernels: AttentionKernels) -> list[Tensor]:
        out = kernels(self.batch, self.heads, *self.inputs)
        return [out.detach(), *torch.autograd.grad(out, self.inputs, self.grad_out)]

    def precompile(self, *choices: AttentionKernels) -> None:
        from trainready_kernels.launch import precompile

        precompile(lambda: [self.run(kernels) for kernels in choices])

    def agrees(self, tried: AttentionKernels, trusted: AttentionKernels) -> bool:
        try:
            pairs = list(zip(self.run(tried), self.run(trusted), strict=True))
        except Exception:  # Triton raises classes of its own
            return False
        return all(_is_close(*pair) for pair in pairs)

    def agrees_and_is_faster(self, tried: AttentionKernels, trusted: AttentionKernels) -> bool:
        return self.agrees(tried, trusted) and self.seconds(tried) < self.seconds(trusted)

    def seconds(self, kernels: AttentionKernels) -> float:
        return seconds_of(lambda: self.run(kernels), self.grad_out.device)
