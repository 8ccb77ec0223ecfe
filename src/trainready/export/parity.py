"""Whether an export is the trained model."""

from __future__ import annotations

from trainready.core.errors import TrainreadyError
from trainready.export.request import BITS
from trainready_runtime.core.protocol import Comparison

# In units of the spread of the trained model's logits; docs/guides/export.md has the measurements.
TOLERANCE = {"f32": 0.05, "f16": 0.05, "bf16": 0.05, "q8_0": 0.15}
NOISE = 0.9  # logits that have nothing to do with the model's are off by 1 or more
ROUGH = 0.4
NEAR_TIE = 2  # tolerances: both logits may be off by one
NEARER = 0.7  # rounding would have to point within 45 degrees of the way back to the base


class AdapterLost(TrainreadyError):
    pass


def tolerance_of(kind: str | None) -> float:
    return TOLERANCE.get(kind or "bf16", NOISE)


def require_parity(comparison: Comparison, kind: str | None) -> list[str]:
    """Raises unless it passes, and gives what the user should know."""
    deviation, tolerance, lossy = comparison["deviation"], tolerance_of(kind), kind not in (None, *BITS)
    same = f"{comparison['same_tokens']} of {comparison['positions']} tokens are the trained model's"
    details = (
        f"{same}. Its logits are off by {deviation:.3g}, where {tolerance} is allowed. Nothing was kept."
    )
    base, effect = comparison["base_deviation"], comparison["adapter_effect"]
    if base is not None and base < NEARER * deviation and not lossy:
        message = "the export answers like the base model: the adapter's change is lost"
        raise AdapterLost(message, details=details, hint="`--type f32` keeps the smallest changes")
    if deviation > tolerance or (comparison["worst_miss"] > NEAR_TIE * tolerance and not lossy):
        finer = "q8_0" if lossy else "f16" if kind == "q8_0" else "f32"
        hint = (
            f"`--type {finer}` rounds less; " * (kind != "f32")
            + "`--format adapter` or `merged` needs no GGUF"
        )
        raise TrainreadyError("the export does not answer like the trained model", details=details, hint=hint)
    warnings = []
    if deviation > ROUGH:
        warnings.append(f"{kind} costs this model much: only {same}; a larger `--type` keeps more")
    if effect is not None and effect < deviation:
        warnings.append(
            f"the adapter changes these test answers less than rounding to {kind or '16 bits'} does, "
            "so try it on your own prompts"
        )
    return warnings
