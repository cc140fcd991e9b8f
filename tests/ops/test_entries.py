"""The quick test of dict entries agrees with plain lookups, however the dicts change."""

import random
from types import SimpleNamespace

import pytest

from paddle_fusion.core.entries import MISSING, entries_test

KEYS = [f"key_{index}" for index in range(12)]


@pytest.mark.parametrize("create", [dict, lambda: vars(SimpleNamespace()), lambda: vars(type("A", (), {})())])
def test_after_random_changes(create):
    draw, values, outcomes = random.Random(0), [object(), object()], set()
    for _ in range(200):
        held = create()
        held.update(dict.fromkeys(draw.sample(KEYS, 8), values[0]))
        entries = [(held, key, held.get(key, MISSING)) for key in draw.sample(KEYS, 3)]
        is_unchanged = entries_test(entries)
        for key in draw.choices(KEYS, k=12):
            held.pop(key, None)  # so that it moves to the end
            if draw.random() < 0.8:
                held[key] = values[draw.random() < 0.1]
            expected = all(held.get(key, MISSING) is value for _, key, value in entries)
            assert is_unchanged() == expected
            outcomes.add(expected)
    assert outcomes == {True, False}
