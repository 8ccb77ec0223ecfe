"""Adds to a plan the embedding rows of the data's tokens that the model has never learnt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safetensors import SafetensorError

from trainready_runtime.core.stages import MERGE_HINT
from trainready_runtime.data.corpus import Corpus
from trainready_runtime.models import untrained_tokens
from trainready_runtime.models.checkpoint import Checkpoint
from trainready_runtime.models.loading import meta_model
from trainready_runtime.models.weights import read_model
from trainready_runtime.train.model_plan import ModelPlan
from trainready_runtime.train.vocabulary import rows_of


def with_untrained_tokens(
    plan: ModelPlan, tokenizer: Any, corpus: Corpus, notice: Callable[[str], None]
) -> ModelPlan:
    """Returns a plan that also trains the rows of the data's tokens that the model never learnt."""
    if plan.settings.method == "full" or plan.adapts_token_tables:  # these reach the rows already
        return plan
    found = _untrained_tokens(plan, tokenizer, corpus)
    tokens = tuple(token for token in found if token not in plan.token_rows)
    if not tokens:
        return plan
    if plan.settings.method in ("dpo", "kto", "grpo"):  # they only rank what the model can write
        notice(
            f"`{plan.files.name}` has never learnt `{tokenizer.convert_ids_to_tokens(tokens[-1])}`, and "
            f"{plan.settings.method} cannot teach it; start from an instruct model, or from a "
            "`--method lora` run"
        )
        return plan
    if plan.settings.from_adapter:
        notice(
            f"`{plan.files.name}` has never learnt `{tokenizer.convert_ids_to_tokens(tokens[-1])}`, and "
            f"the adapter in {plan.settings.from_adapter} does not train its row; to do so, {MERGE_HINT}"
        )
        return plan
    return plan.with_token_rows(tokens)


def _untrained_tokens(plan: ModelPlan, tokenizer: Any, corpus: Corpus) -> tuple[int, ...]:
    """Finds the untrained tokens, if the weights are on disk as safetensors."""
    try:
        stored = read_model(plan.files.folder)
    except (OSError, SafetensorError):  # a dry run downloads no weights, and loading reports damaged ones
        return ()
    if not stored:
        return ()
    model = meta_model(plan.config, trust_remote_code=plan.settings.trust_remote_code)
    weights = Checkpoint(stored, model).weights
    embedding_name = f"{plan.structure.embedding}.weight"
    head_name = embedding_name if plan.tied else f"{plan.structure.head}.weight"
    if embedding_name not in weights or head_name not in weights:
        return ()
    embedding, head = weights[embedding_name].load(), weights[head_name].load()
    size = plan.base_vocabulary
    if len(embedding) != size or len(head) != size:  # loading the model will say so
        return ()

    added = {n for n, token in tokenizer.added_tokens_decoder.items() if n < size and str(token).strip()}
    spare = added | set(range(len(tokenizer), size))
    added.difference_update(plan.token_pieces)  # these train anyway
    if corpus.processor:
        added.discard(corpus.processor.image_token_id)  # features take the place of its embedding
    if plan.padding_token is not None and not embedding[plan.padding_token].any():
        added.discard(plan.padding_token)  # torch makes this row zero on purpose
    usage = untrained_tokens.usage_of(rows_of(corpus), added, plan.sizes["vocabulary"])
    return untrained_tokens.find_untrained(embedding, head, usage, spare)
