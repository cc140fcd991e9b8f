"""Verification leaves alone what other threads do meanwhile."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.integrations.verify.verifier import Verifier
from tests.backends.on_device.test_patched_layers import MLP, rows
from tests.integrations.tiny import patched


def draws():
    return paddle.rand([1]).item(), np.random.rand(), random.random()


@pytest.mark.parametrize("in_a_copy", [False, True])
def test_another_threads_random_numbers_do_not_repeat(in_a_copy, monkeypatch):
    layer, x, verify, drawn = patched(MLP()), rows(), Verifier.verify, []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # starts the thread
        monkeypatch.setattr(
            Verifier, "verify", lambda *a: drawn.append(pool.submit(draws).result()) or verify(*a)
        )
        copy.deepcopy(layer)(x) if in_a_copy else patched(layer)
    assert all(a != b for a, b in zip(drawn[0], draws(), strict=True))


def test_threads_take_turns_to_patch_and_unpatch():
    layer, x = MLP(), rows()
    expected = layer(x).numpy()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda change: change(layer), [patched, pf.unpatch] * 20))
    np.testing.assert_allclose(layer(x).numpy(), expected, atol=2e-5)
    pf.unpatch(layer)
    assert "forward" not in vars(layer) and type(layer.fc1) is paddle.nn.Linear
