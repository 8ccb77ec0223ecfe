"""Which blocks are checkpointed, and when offloaded weights and activations move."""

from hypothesis import given
from hypothesis import strategies as st

from trainready_runtime.backends import schedule


def test_the_blocks_that_save_the_most_are_checkpointed_first_and_evenly():
    saved_bytes = [10, 30, 1] * 4
    assert schedule.checkpointed_blocks(saved_bytes, 2) == {1, 7}
    assert schedule.checkpointed_blocks(saved_bytes, 5) == {1, 4, 7, 10, 0}
    assert schedule.checkpointed_blocks(saved_bytes, 12) == set(range(12))


@given(st.integers(1, 80), st.data())
def test_the_first_layer_is_the_last_to_be_offloaded(layers, data):
    count = data.draw(st.integers(0, layers))
    chosen = schedule.offloaded_layers(layers, count)
    assert len(chosen) == count and (0 in chosen) == (count == layers)


@given(st.sets(st.integers(0, 11)))
def test_weights_are_there_in_time_and_never_more_than_three_blocks(offloaded):
    in_vram, copies = set(), []
    for order in [range(12), range(11, -1, -1)] * 2:
        copies.append(0)
        for turn in schedule.weight_turns(order, offloaded):
            block, fetch, release = turn.block, turn.fetch, turn.release
            copies[-1] += len(set(fetch) - in_vram)
            in_vram |= set(fetch)
            assert len(in_vram) <= 3
            assert block in in_vram or block not in offloaded
            if release:
                in_vram.remove(block)
    # A pass starts with the blocks that the one before ended with, so two of them need no copy.
    assert sum(copies[2:]) <= 2 * max(len(offloaded) - 2, 0)


def test_activations_return_gradually_and_each_before_its_turn():
    blocks, size = 24, 100
    ahead = [schedule.prefetched_activations([size] * left, 12 * size, blocks) for left in range(blocks)]
    assert ahead == sorted(ahead) and ahead[-1] <= 12
    assert all(count >= min(left, 2) for left, count in enumerate(ahead))
    assert ahead[12] < 12  # though the budget would take all twelve
