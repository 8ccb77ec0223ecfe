"""How a family's settings and weights are written for llama.cpp."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

if TYPE_CHECKING:
    from gguf import GGUFWriter


@dataclass(frozen=True)
class Transform:
    """A change from transformers' form of a weight to llama.cpp's, and the way back."""

    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor]
    lora_matrix: Literal["a", "b"] | None = None  # the matrix of a LoRA adapter that must change alike


def shifted(offset: float) -> Transform:
    return Transform(lambda tensor: tensor + offset, lambda tensor: tensor - offset)


def scaled(factor: float) -> Transform:
    return Transform(lambda tensor: tensor * factor, lambda tensor: tensor / factor, "b")


def squeezed(dim: int) -> Transform:
    return Transform(lambda tensor: tensor.squeeze(dim), lambda tensor: tensor.unsqueeze(dim))


def reordered_rows(order: Tensor) -> Transform:
    return Transform(lambda tensor: tensor[order], lambda tensor: tensor[order.argsort()], "b")


def reordered_columns(order: Tensor) -> Transform:
    return Transform(lambda tensor: tensor[:, order], lambda tensor: tensor[:, order.argsort()], "a")


TRANSPOSED = Transform(lambda tensor: tensor.mT, lambda tensor: tensor.mT)


class Fused(Protocol):
    """A weight that llama.cpp keeps as several tensors."""

    @property
    def names(self) -> Sequence[str]: ...

    def split(self, fused: Tensor) -> Sequence[Tensor]: ...

    def join(self, parts: list[Tensor]) -> Tensor: ...


@dataclass(frozen=True)
class GateAndUp:
    """The two GGUF tensors of the experts' fused gate and up projection, of shape [experts, outputs, ...]."""

    kind: str = "weight"
    interleaved: bool = False  # whether the outputs alternate, rather than the gate's coming first

    @property
    def names(self) -> tuple[str, str]:
        return f"ffn_gate_exps.{self.kind}", f"ffn_up_exps.{self.kind}"

    def split(self, fused: Tensor) -> Sequence[Tensor]:
        return (fused[:, 0::2], fused[:, 1::2]) if self.interleaved else fused.chunk(2, dim=1)

    def join(self, parts: list[Tensor]) -> Tensor:
        return torch.stack(parts, dim=2).flatten(1, 2) if self.interleaved else torch.cat(parts, dim=1)


Names = Mapping[str, str | GateAndUp]


def expert_names(module: str) -> Names:
    """Returns the names for transformers' usual module of stacked experts."""
    return {f"{module}.gate_up_proj": GateAndUp(), f"{module}.down_proj": "ffn_down_exps.weight"}


def write_experts(writer: GGUFWriter, count: int, per_token: int, dim: int) -> None:
    """Writes how many experts a layer has, how many a token uses, and their inner size."""
    writer.add_expert_count(count)
    writer.add_expert_used_count(per_token)
    writer.add_expert_feed_forward_length(dim)


def write_mrope(writer: GGUFWriter, rope_parameters: Mapping[str, Any], rope_dim: int) -> None:
    """Writes how multimodal RoPE shares its frequencies among time, height and width."""
    frequencies = rope_dim // 2
    thirds = [len(range(axis, frequencies, 3)) for axis in range(3)]  # for text, the shares do not matter
    sections = rope_parameters.get("mrope_section", thirds)
    writer.add_rope_dimension_sections([*sections, 0][:4])  # llama.cpp has a fourth, which is unused


def layer_period(layer_types: Sequence[str]) -> int | None:
    """Returns n if exactly every nth layer has full attention, which is how llama.cpp describes a pattern."""
    is_full = [kind == "full_attention" for kind in layer_types]
    period = [*is_full, True].index(True) + 1
    repeats = all(full == (number % period == 0) for number, full in enumerate(is_full, 1))
    return period if repeats else None


class GgufMapping:
    """The mapping of a model that is laid out like Llama. A family that differs overrides what differs.

    Every `config` here is the text model's. A weight's `name` is relative to its layer, or else to the
    decoder: `self_attn.q_proj.weight`, `embed_tokens.weight`.
    """

    # GGUF's names. A module's entry serves its `weight` and its `bias`. Other weights are named in full.
    names: ClassVar[Names] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }
    rope_types: tuple[str, ...] = ("default", "linear", "yarn", "llama3")
    needs_tied_head = False  # whether llama.cpp always uses the embedding as the head
    ignores_adapter_on: tuple[str, ...] = ()  # weights to which llama.cpp does not apply a GGUF adapter
    sentencepiece_kind = "sentencepiece"  # how llama.cpp runs a SentencePiece-style tokenizer of this family
    visible_tokens: tuple[str, ...] = ()  # special tokens that llama.cpp's chat parser must see in a reply

    def __init__(self, architecture: str, *, interleaved_rope: bool = False) -> None:
        """`interleaved_rope` says that llama.cpp rotates neighbouring dimensions in this architecture."""
        self.architecture, self.interleaved_rope = architecture, interleaved_rope

    def why_unsupported(self, config: Any) -> str | None:
        """Returns the reason, if this mapping cannot describe a model with these settings."""
        kind = self.rope_parameters(config)["rope_type"]
        return None if kind in self.rope_types else f"its RoPE is of type `{kind}`"

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(self.context_limit(config) or config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(self.mlp_dim(config))
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(self.kv_heads(config))
        writer.add_key_length(self.head_dim(config))
        writer.add_value_length(self.head_dim(config))
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._write_rope(writer, config)

    def _write_rope(self, writer: GGUFWriter, config: Any) -> None:
        from gguf import RopeScalingType  # here, since training imports this module too

        rope = self.rope_parameters(config)
        writer.add_rope_dimension_count(self.rope_dim(config))
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def write_tower_settings(self, writer: GGUFWriter, whole_config: Any) -> None:
        """Writes what llama.cpp must know to accept the input of a tower, which is a file of its own."""

    def transforms(self, config: Any, name: str) -> list[Transform]:
        """Lists the changes that the weight `name` needs, in order."""
        if not self.interleaved_rope or not name.startswith(("self_attn.q_proj.", "self_attn.k_proj.")):
            return []
        # transformers pairs dimension i of a head with i + dim/2; llama.cpp pairs 2i with 2i + 1.
        heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
        rows = torch.arange(heads * self.head_dim(config)).view(heads, 2, -1)
        return [reordered_rows(rows.mT.flatten())]

    def extra_tensors(self, config: Any) -> dict[str, Tensor]:
        """Returns the GGUF tensors that come from settings rather than weights."""
        rope = self.rope_parameters(config)
        if rope["rope_type"] != "llama3":
            return {}
        dim = self.head_dim(config)  # llama.cpp divides each frequency by a factor of its own
        unscaled = rope["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        return {"rope_freqs.weight": unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]}

    def ignored_window(self, config: Any) -> int | None:
        """Returns the model's sliding window, if it has one that llama.cpp does not apply."""
        return None

    def context_limit(self, config: Any) -> int | None:
        """Returns the context within which llama.cpp is exact, if that is shorter than the model's."""
        window = self.ignored_window(config)
        return window if window and window < config.max_position_embeddings else None

    def rope_parameters(self, config: Any) -> Mapping[str, Any]:
        return dict(config.rope_parameters)

    def rope_dim(self, config: Any) -> int:
        """Returns how many dimensions of a head RoPE rotates."""
        return self.head_dim(config)

    def head_dim(self, config: Any) -> int:
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    def kv_heads(self, config: Any) -> int | list[int]:
        """Returns the number of key and value heads, or one number for each layer."""
        return int(config.num_key_value_heads)

    def mlp_dim(self, config: Any) -> int | list[int]:
        """Returns the inner size of the MLP, or one size for each layer."""
        return int(config.intermediate_size)
