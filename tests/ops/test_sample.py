import math

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.testing.operators.sample import kept_probabilities
from tests.ops.helpers import randn, tensor

DRAWS = 2000


def shares(logits, **options):
    tokens = pf.sample(tensor([logits] * DRAWS), seed=0, step=range(DRAWS), **options).numpy()
    return np.bincount(tokens, minlength=len(logits)) / DRAWS


@pytest.mark.parametrize(
    ("probabilities", "options", "expected"),
    [
        ([0.45, 0.25, 0.2, 0.1], {}, [0.45, 0.25, 0.2, 0.1]),
        ([0.45, 0.25, 0.2, 0.1], {"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ([0.8, 0.2], {"temperature": 2, "min_p": 0.4}, [2 / 3, 1 / 3]),
        ([0.1, 0.3, 0.3, 0.3], {"top_k": 2}, [0, 1 / 3, 1 / 3, 1 / 3]),
        ([0.25] * 4, {"top_p": 0.5}, [0, 0, 0.5, 0.5]),
        ([0.2, 0.4, 0.4], {"temperature": 0, "top_p": 0.1}, [0, 1, 0]),
        ([0.5, math.inf, 0.5, math.inf], {}, [0, 0.5, 0, 0.5]),
    ],
)
def test_filters_apply_in_transformers_order(backend, probabilities, options, expected):
    found = shares(np.log(probabilities), **options)
    assert (found > 0).tolist() == [share > 0 for share in expected]
    np.testing.assert_allclose(found, expected, atol=0.035)


def test_ties_at_the_kth_logit_stay_at_every_batch_size(backend):
    for rows in (1, 2, 33):
        logits = tensor([[1, 2, 2, 2]] * rows)
        assert {pf.sample(logits, top_k=2, seed=seed)[-1].item() for seed in range(24)} == {1, 2, 3}


def test_a_rows_draws_do_not_depend_on_its_neighbours(backend):
    def draws(seed, slot):
        logits = paddle.zeros([1 if seed == 5 else len(seed), 100])
        return [pf.sample(logits, seed=seed, step=step)[slot].item() for step in range(16)]

    alone = draws(5, 0)
    assert alone == draws([5, None], 0) == draws([None, 9, 5], 2)
    assert len(set(alone)) > 10


def test_without_a_seed_it_follows_paddles(backend):
    def draw(seed):
        paddle.seed(seed)
        pf.sample(paddle.zeros([3, 9]), temperature=0)  # greedy rows draw nothing
        return [pf.sample(paddle.zeros([8, 1000])).tolist() for _ in range(2)]

    first, second = draw(1)
    assert [first, second] == draw(1) != draw(2)
    assert first != second and len(set(first)) > 5


def test_options_may_be_arrays_and_tensors(backend):
    logits, lists = randn(3, 50), {"temperature": [0.0, 0.5, 2.0], "top_k": [0, 3, 9], "seed": [1, 2, 3]}
    expected = pf.sample(logits, **lists).tolist()
    for form in (np.array, paddle.to_tensor, tuple):
        assert pf.sample(logits, **{name: form(x) for name, x in lists.items()}).tolist() == expected


def test_the_reference_keeps_what_transformers_keeps():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    random = np.random.default_rng(0)
    for trial in range(60):
        logits = random.normal(0, 2, 40).round(trial % 3)  # with ties
        temperature, top_k, top_p, min_p = random.uniform(0.3, 2), trial % 30 + 1, *random.random(2) ** [1, 4]
        scores = torch.tensor(logits[None])
        for name, value in (("Temperature", temperature), ("TopK", top_k), ("TopP", top_p), ("MinP", min_p)):
            scores = getattr(transformers, f"{name}LogitsWarper")(value)(None, scores)
        expected, found = (
            scores.softmax(1)[0].numpy(),
            kept_probabilities(logits, temperature, top_k, top_p, min_p),
        )
        np.testing.assert_allclose(np.sort(found), np.sort(expected), atol=1e-12)


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        ([1.0, 2.0], {}, r"logits has shape \[2\]; expected rank 2"),
        ([[]], {}, "expected at least one token"),
        ([[1.0], [math.nan]], {}, "a NaN, or only -inf, in row 1"),
        ([[1.0, math.nan]], {"temperature": 0}, "a NaN, or only -inf, in row 0"),
        ([[-math.inf] * 2], {}, "a NaN, or only -inf, in row 0"),
        ([[1.0]], {"temperature": [1, 2]}, "temperature has 2 entries; expected one number, or 1"),
        ([[1.0]], {"temperature": math.nan}, "temperature is nan"),
        ([[1.0]], {"top_k": -1}, "top_k is -1"),
        ([[1.0]], {"top_k": 1.5}, "top_k is 1.5"),
        ([[1.0]], {"top_p": 1.1}, "top_p is 1.1"),
        ([[1.0]], {"min_p": -0.1}, "min_p is -0.1"),
        ([[1.0]], {"seed": "1"}, "seed is '1'"),
        ([[1.0]], {"step": -1}, "step is -1"),
    ],
)
def test_bad_input(cpu_only, backend, logits, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pf.sample(tensor(logits), **options)


def test_in_a_static_graph_of_any_batch_size(cpu_only):
    def choose(logits):
        return pf.sample(logits, top_k=9, top_p=0.8, seed=4)

    static = paddle.jit.to_static(choose, [paddle.static.InputSpec([None, 30])], full_graph=True)
    assert static(randn(5, 30)).tolist() == choose(randn(5, 30)).tolist()
