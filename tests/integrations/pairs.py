"""Parametrises a test over model families and a second option."""

import pytest

from tests.conftest import BACKENDS


def each_pair(families, name, values):
    """.ci/run has every family, with the values in turn. .ci/platforms has the remaining pairs."""
    pairs = [
        pytest.param(
            family,
            value,
            id=f"{family.__name__}-{value}",
            marks=() if value == values[index % len(values)] else pytest.mark.platforms,
        )
        for index, family in enumerate(families)
        for value in values
    ]
    return pytest.mark.parametrize(("family", name), pairs)


def on_each_backend(families):
    """.ci/run has every family on the default backend, and every other one on the fallback."""
    pairs = [
        pytest.param(
            family, backend, marks=pytest.mark.platforms if backend == "paddle" and index % 2 else ()
        )
        for index, family in enumerate(families)
        for backend in BACKENDS
    ]
    return pytest.mark.parametrize(("family", "backend"), pairs, indirect=["backend"])
