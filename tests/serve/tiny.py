"""A GGUF of chosen weights that a real llama.cpp loads in a moment."""

import gguf
import numpy as np

WIDTH = 32
COLOURS = {"Red.": (1, -1, -1), "Blue.": (-1, -1, 1), "White.": (1, 1, 1), "Black.": (-1, -1, -1)}
RGB = slice(2, 5)  # the dimensions that carry a picture's colour
# Tool calls as Qwen and Hermes write them. llama-server derives its parser from this.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def write_model(
    path,
    *,
    says="Hello.",
    context=4096,
    architecture="llama",
    endless=False,
    shard_tensors=0,
    template=TEMPLATE,
    sees=False,
):
    """Whatever it is asked, it answers `says`, which is one token. An endless one never stops.

    With `write_projector`'s file, one that `sees` names the colour of a picture's upper half instead.
    """
    answers = [*(COLOURS if sees else ()), says]
    special = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
    tokens = [
        *special,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *(each.replace(" ", "\u2581") for each in answers),
    ]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 3, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(answers)]
    )
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    if template:
        writer.add_chat_template(template)

    # The one block adds nothing, so the next token depends on the last alone: on whether that was `says`.
    embedding, output = np.zeros((2, len(tokens), WIDTH), np.float32)
    embedding[: -len(answers), 0] = embedding[-len(answers) :, 1] = 1
    output[-1, 0] = output[-1 if endless else 2, 1] = 20
    names = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    block = {name: np.zeros((WIDTH, WIDTH), np.float32) for name in names}
    if sees:  # attention averages the colour over all tokens, which lifts that colour's name above `says`
        block["attn_v"][RGB, RGB], block["attn_output"][RGB, RGB] = np.eye(3), np.eye(3) / 10
        output[-len(answers) : -1, 0] = 19
        output[-len(answers) : -1, RGB] = 40 * np.array(list(COLOURS.values()))
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name, weight in block.items():
        writer.add_tensor(f"blk.0.{name}.weight", weight)
    return _finished(writer, path)


def write_projector(path, *, width=WIDTH, **stored):
    """A projector for that model, in Gemma 3's form. A picture takes 64 tokens, plus the text around them.

    `stored` are the numbers that our export adds, such as `image_size`.
    """
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    writer.add_vision_image_size(32)
    writer.add_vision_patch_size(2)
    writer.add_vision_projector_scale_factor(2)
    writer.add_vision_embedding_length(WIDTH)
    writer.add_vision_feed_forward_length(WIDTH)
    writer.add_vision_projection_dim(width)
    writer.add_vision_block_count(0)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    for name, value in stored.items():
        writer.add_uint32(f"trainready.{name}", value)
    patches, positions = np.zeros((WIDTH, 3, 2, 2), np.float32), np.zeros((16 * 16, WIDTH), np.float32)
    patches[RGB] = np.eye(3)[:, :, None, None] / 4
    positions[8 * 16 :, 5] = 1000  # after the norm, nothing is left of the lower half's colour
    writer.add_tensor("v.patch_embd.weight", patches)
    writer.add_tensor("v.position_embd.weight", positions)
    writer.add_tensor("mm.soft_emb_norm.weight", np.ones(WIDTH, np.float32))
    writer.add_tensor("mm.input_projection.weight", np.eye(WIDTH, width, dtype=np.float32))
    return _finished(writer, path)


def _finished(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
