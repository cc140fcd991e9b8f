"""Parses the `rope_scaling` dictionary, in all the spellings that checkpoints use."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from paddle_fusion.core import checks

_TYPE_ALIASES = {"mrope": "default", "su": "longrope", "dynamic_ntk": "dynamic"}
_KNOWN_FIELDS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    *("factor", "max_position_embeddings", "original_max_position_embeddings", "attention_factor"),
    *("low_freq_factor", "high_freq_factor", "alpha"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale", "finetuned", "mrope_time_last"),
}
_REQUIRED: Any = object()


def without_nulls(name: str, fields: object) -> dict[str, Any]:
    if fields is not None and not isinstance(fields, Mapping):
        raise TypeError(
            f"{name} is {fields!r}; expected a dict such as {{'rope_type': 'linear', 'factor': 2}}"
        )
    return {key: value for key, value in (fields or {}).items() if value is not None}


def unknown_fields(scaling: Mapping[str, object]) -> list[str]:
    return sorted(map(str, scaling.keys() - _KNOWN_FIELDS))


class Settings:
    """Reads and checks the fields of `scaling`. A null counts as absent."""

    def __init__(self, scaling: object, max_position_embeddings: int | None, types: Collection[str]) -> None:
        self.fields = without_nulls("scaling", scaling)
        self.rope_type = self._read_type(types)
        self._max_position_embeddings = max_position_embeddings
        if unknown := unknown_fields(self.fields):
            warnings.warn(f"rotary tables take no account of these scaling fields: {unknown}", stacklevel=3)

    def _read_type(self, types: Collection[str]) -> str:
        spelt = {key: checks.lowered(self.fields[key]) for key in ("rope_type", "type") if key in self.fields}
        for key, name in spelt.items():
            checks.choice(key, name, (*types, *_TYPE_ALIASES))
        if "mrope" in spelt.values() and "mrope_section" not in self.fields:
            raise ValueError("mrope_section is missing; type 'mrope' needs it")
        if not spelt and self.fields.keys() & {"factor", "short_factor", "long_factor"}:
            raise ValueError(f"rope_type is missing from {self.fields}; expected one of {', '.join(types)}")
        # "mrope" says how positions are laid out, so it goes with any scaling.
        names = {_TYPE_ALIASES.get(name, name) for name in spelt.values() if name != "mrope"}
        if len(names) > 1:
            raise ValueError(
                f"rope_type is {spelt['rope_type']!r} but type is {spelt['type']!r}; expected one"
            )
        name = names.pop() if names else "default"
        return "longrope" if name == "yarn" and "long_factor" in self.fields else name  # early Phi-3

    def _required(self, name: str, value: object) -> Any:
        if value is None:
            raise ValueError(f"{name} is missing; rope type {self.rope_type!r} needs it")
        return value

    def positive(self, name: str, default: object = _REQUIRED) -> Any:
        """A number above 0, or `default` if there is none."""
        if name not in self.fields and default is not _REQUIRED:
            return default
        checks.number(name, self._required(name, self.fields.get(name)), 0, exclusive=True)
        return float(self.fields[name])

    def weight(self, name: str) -> float:
        """A number that is switched off by 0, as by its absence."""
        checks.number(name, self.fields.get(name, 0), 0)
        return float(self.fields.get(name, 0))

    def flag(self, name: str, default: bool) -> bool:
        checks.flag(name, self.fields.get(name, default))
        return bool(self.fields.get(name, default))

    def per_pair(self, name: str, pairs: int) -> np.ndarray:
        values = self._required(name, self.fields.get(name))
        if np.ndim(values) != 1 or len(values) != pairs:
            raise ValueError(f"{name} has shape {list(np.shape(values))}; expected {pairs} numbers, dim / 2")
        for value in values:
            checks.number(f"an entry of {name}", value, 0, exclusive=True)
        return np.array(values, np.float64)

    def max_length(self) -> float:
        length = self._required("max_position_embeddings", self._max_position_embeddings)
        checks.number("max_position_embeddings", length, 1)
        return float(length)

    def trained_length(self) -> float:
        return self.positive("original_max_position_embeddings", None) or self.max_length()
