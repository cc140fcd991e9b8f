"""Fills in the defaults of one section of a model's config, and rejects unsupported values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from paddle_fusion.core import checks

Config = dict[str, Any]


def completed(
    name: str, given: object, defaults: Config, supported: Mapping[str, Sequence[object]]
) -> Config:
    """`given` over `defaults`. A field in `supported` takes one of the values there, by default the first."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"{name} is {given!r}; expected a JSON object")
    config = defaults | {key: values[0] for key, values in supported.items()}
    config |= {key: value for key, value in (given or {}).items() if value is not None}
    for key, values in supported.items():
        if checks.lowered(config[key]) not in values:
            raise ValueError(f"{name}.{key} is {config[key]!r}; expected {' or '.join(map(repr, values))}")
    for key, default in defaults.items():
        if type(default) is int:
            checks.integer(f"{name}.{key}", config[key], 1)
        elif type(default) is float:
            checks.number(f"{name}.{key}", config[key], 0)
    return config
