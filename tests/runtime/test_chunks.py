"""Cutting a batch into chunks of whole examples."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from trainready_runtime.ops.batches import consecutive_groups, continued, pack


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=8), st.integers(1, 40))
def test_each_chunk_is_the_batch_that_its_examples_would_make(sizes, tokens):
    examples = [continued(range(prompt), range(20, 20 + answer)) for prompt, answer in sizes]
    batch = pack(examples)
    groups = consecutive_groups(batch.lengths, tokens)
    assert [index for group in groups for index in range(len(examples))[group]] == list(range(len(examples)))
    for group in groups:
        chunk, expected = batch.select(group), pack(examples[group])
        torch.testing.assert_close(vars(chunk), vars(expected), rtol=0, atol=0)
        assert torch.equal(batch.tokens[batch.rows_of(group)], expected.tokens)
        assert len(chunk.tokens) <= tokens or len(chunk.lengths) == 1
        if group.stop < len(examples):
            assert len(chunk.tokens) + batch.lengths[group.stop] > tokens
