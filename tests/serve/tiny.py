"""A GGUF of chosen weights that a real llama.cpp loads in a moment."""

import gguf
import numpy as np

WIDTH = 32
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
):
    """Whatever it is asked, it answers `says`, which is one token. An endless one never stops."""
    special = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), says.replace(" ", "\u2581")]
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
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 3, *[kinds.BYTE] * 256, kinds.NORMAL])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    if template:
        writer.add_chat_template(template)

    # The one block adds nothing, so the next token depends on the last alone: on whether that was `says`.
    embedding, output = np.zeros((2, len(tokens), WIDTH), np.float32)
    embedding[:-1, 0] = embedding[-1, 1] = 1
    output[-1, 0] = output[-1 if endless else 2, 1] = 20
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((WIDTH, WIDTH), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
