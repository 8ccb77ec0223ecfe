from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels import exact
from tests.kernels.exact import TOLERANCE, assert_close, assert_matches, trainable
from trainready_kernels import chunked_loss


def batch(rows, vocabulary, dtype=torch.float32, width=24):
    labels = torch.randint(vocabulary, (rows,))
    labels[:1], labels[1:2], labels[2::5] = 0, vocabulary - 1, -100
    return trainable(rows, width, dtype=dtype), trainable(vocabulary, width, dtype=dtype, scale=0.2), labels


class Allocations(TorchDispatchMode):
    """Notes the size in bytes of the storage behind every tensor that an operator returns."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if torch.is_tensor(result):
            storage = result.untyped_storage()
            self.sizes[storage] = storage.nbytes()
        return result

    def of_at_least(self, size_bytes, besides):
        given = {tensor.untyped_storage() for tensor in besides}
        return [size for storage, size in self.sizes.items() if size >= size_bytes and storage not in given]


@pytest.mark.parametrize(
    ("rows", "vocabulary", "chunk_rows"),
    [(37, 301, None), (37, 301, 7), (5, 9001, 3), (3, 5, 1), (0, 301, 7)],
)
def test_loss_and_gradients(operations, dtype, rows, vocabulary, chunk_rows):
    operation = partial(operations.linear_cross_entropy, chunk_rows=chunk_rows)
    (loss,) = assert_matches(operation, exact.linear_cross_entropy, batch(rows, vocabulary, dtype), dtype)
    assert loss.dtype == torch.float32


@pytest.mark.parametrize("frozen", [0, 1], ids=["hidden", "weight"])
def test_one_frozen_input(operations, frozen):
    arguments = batch(9, 301)
    arguments[frozen].requires_grad_(False)
    assert_matches(operations.linear_cross_entropy, exact.linear_cross_entropy, arguments, torch.float32)


def test_views(operations):
    arguments = trainable(24, 9).T, trainable(24, 301, scale=0.2).T, torch.randint(301, (18,))[::2]
    assert_matches(operations.linear_cross_entropy, exact.linear_cross_entropy, arguments, torch.float32)


def test_temporaries_in_several_slices(operations, dtype, monkeypatch):
    monkeypatch.setattr(chunked_loss, "SCRATCH_BUDGET_BYTES", 5000)
    assert_matches(operations.linear_cross_entropy, exact.linear_cross_entropy, batch(11, 301, dtype), dtype)


@pytest.mark.parametrize("offset", [-500, 500])
def test_logits_far_from_zero(operations, offset):
    logits = trainable(9001, 3).add(offset).detach().requires_grad_()
    arguments = torch.eye(3), logits, torch.tensor([0, 4500, 9000])
    assert_matches(operations.linear_cross_entropy, exact.linear_cross_entropy, arguments, torch.float32)


def test_all_labels_ignored(operations, dtype):
    hidden, weight, labels = batch(9, 301, dtype)
    loss = operations.linear_cross_entropy(hidden, weight, labels.fill_(-100))
    loss.backward()
    assert loss == 0
    assert not hidden.grad.any()
    assert not weight.grad.any()


@pytest.mark.parametrize("label", [-1, 301, 2**32])
def test_a_label_outside_the_vocabulary_gives_nan(operations, label):
    hidden, weight, labels = batch(9, 301)
    labels[4] = label
    assert operations.linear_cross_entropy(hidden, weight, labels).isnan()


def test_a_loss_scale_beyond_the_range_of_fp16(operations):
    arguments = trainable(9, 24, dtype=torch.float16, scale=0.05), *batch(9, 301, torch.float16)[1:]
    arguments[1].data.mul_(0.25)
    upstream = partial(torch.full_like, fill_value=2.0**17)
    operation = operations.linear_cross_entropy
    assert_matches(operation, exact.linear_cross_entropy, arguments, torch.float16, upstream)


def test_fp16_keeps_tiny_probabilities(operations):
    weight = torch.zeros(301, 1, dtype=torch.float16)
    weight[0] = 16
    weight.requires_grad_()
    loss = operations.linear_cross_entropy(weight.new_ones(1, 1), weight, torch.tensor([0]))
    (loss * 2**14).backward()
    expected = weight.double().softmax(0) * 2**14  # of e^-16, which is two steps above zero in fp16
    assert_close(weight.grad[1:], expected[1:], TOLERANCE[torch.float16])


def test_fp16_weight_gradient_whose_sum_over_rows_exceeds_fp16(operations):
    hidden = torch.full((64, 1), 4096.0, dtype=torch.float16)
    weight = torch.zeros(2, 1, dtype=torch.float16, requires_grad=True)
    (operations.linear_cross_entropy(hidden, weight, torch.zeros(64, dtype=torch.int64)) / 64).backward()
    assert weight.grad.flatten().tolist() == [-2048, 2048]


def test_weight_gradient_accumulates_in_fp32(operations):
    hidden = torch.tensor([[512.0], *[[1.0]] * 8], dtype=torch.bfloat16)  # in bf16, 512 + 1 is 512
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    operations.linear_cross_entropy(
        hidden, weight, torch.zeros(9, dtype=torch.int64), chunk_rows=1
    ).backward()
    assert weight.grad.flatten().tolist() == [-260, 260]


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(operations, half):
    hidden, weight, labels = batch(37, 301)
    with torch.autocast(hidden.device.type, half):
        operation = operations.linear_cross_entropy
        (loss,) = assert_matches(operation, exact.linear_cross_entropy, (hidden, weight, labels), half)
    assert loss.dtype == torch.float32
    assert loss == operation(hidden.to(half), weight.to(half), labels)


def test_backward_twice(operations):
    hidden, weight, labels = batch(9, 301)
    loss = 3 * operations.linear_cross_entropy(hidden, weight, labels)
    first = torch.autograd.grad(loss, hidden, retain_graph=True)[0].clone()
    assert torch.equal(torch.autograd.grad(loss, hidden)[0], first)


def test_no_grad_makes_no_gradients(operations):
    hidden, weight, labels = batch(9, 301)
    with torch.no_grad(), Allocations() as allocations:
        loss = operations.linear_cross_entropy(hidden, weight, labels, chunk_rows=4)
    assert not loss.requires_grad
    assert_close(loss, exact.linear_cross_entropy(hidden.double(), weight.double(), labels), 2e-6)
    assert allocations.of_at_least(weight.nbytes, besides=[weight]) == []


def test_holds_one_chunk_of_logits_and_no_gradient_for_a_frozen_weight(operations, monkeypatch):
    row_bytes = 1000 * 4
    monkeypatch.setattr(chunked_loss, "LOGITS_BUDGET_BYTES", 20 * row_bytes)
    monkeypatch.setattr(chunked_loss, "SCRATCH_BUDGET_BYTES", 2 * row_bytes)
    hidden, weight, labels = batch(100, 1000)
    with Allocations() as allocations:
        operations.linear_cross_entropy(hidden, weight.detach(), labels).backward()
    assert allocations.of_at_least(3 * row_bytes, besides=[weight]) == [16 * row_bytes]


def test_refuses_labels_that_do_not_fit(operations):
    hidden, weight, labels = batch(9, 301)
    for wrong in labels[:8], labels.int():
        with pytest.raises(ValueError, match=r"int64 labels\[N\]"):
            operations.linear_cross_entropy(hidden, weight, wrong)
    with pytest.raises(ValueError, match="chunk_rows must be at least 1"):
        operations.linear_cross_entropy(hidden, weight, labels, chunk_rows=0)


def test_each_rows_loss_under_a_softcap(operations):
    def actual(hidden):
        return operations.linear_cross_entropy(
            hidden, weight, labels, softcap=3.0, per_row=True, chunk_rows=4
        )

    def expected(hidden):
        logits = 3 * torch.tanh(hidden @ weight.double().T / 3)
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    weight, labels = torch.randn(101, 16), torch.tensor([5, -100, 0, 100, 7, 7])
    assert_matches(actual, expected, [trainable(6, 16)], torch.float32)
    with pytest.raises(ValueError, match="needs a frozen weight"):
        operations.linear_cross_entropy(torch.ones(6, 16), weight.requires_grad_(), labels, per_row=True)


@pytest.mark.parametrize("softcap", [30.0, 32.0, 60.0])
def test_logits_at_either_end_of_the_softcap(operations, softcap):
    """In the first row all logits are at the lower end, where too large a cap would underflow their sum."""

    def expected(hidden):
        logits = softcap * torch.tanh(hidden @ weight.double().T / softcap)
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    def actual(hidden):
        return operations.linear_cross_entropy(hidden, weight, labels, softcap=softcap, per_row=True)

    # Each label is far from its row's likeliest token. Otherwise the gradient is a difference of near equals.
    weight, labels = torch.linspace(1, 2, 101)[:, None], torch.tensor([5, 0, 100, 0])
    hidden = torch.tensor([[-1000.0], [1000.0], [-20.0], [20.0]], requires_grad=True)
    assert_matches(actual, expected, [hidden], torch.float32)
