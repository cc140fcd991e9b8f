"""A checkpoint's stop tokens and decoding settings, read as Transformers' `generate` reads them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_fusion.core import checks
from paddle_fusion.core.config import Config
from paddle_fusion.engine import Request
from paddle_fusion.models.folder import read_json

_OBEYED = ("max_new_tokens", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")
# Settings that change the tokens and that the engine lacks, each with the values that have no effect.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale"), (1,)),
    **dict.fromkeys(("min_new_tokens", "penalty_alpha", "token_healing"), (0,)),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"), ()),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "sequence_bias": ([], {}),
    "min_length": (0, 1),
    "max_time": (),
}
_UNSUPPORTED_IN_SAMPLING = {"typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}


class GenerationConfig:
    """generation_config.json or, where there is none, the same fields of config.json."""

    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "config.json")
        config = _without_nulls(config.get("text_config") or {}) | _without_nulls(config)
        path = folder / "generation_config.json"
        self._source = path if path.is_file() else folder / "config.json"
        self._given = given = _without_nulls(read_json(path)) if path.is_file() else config
        self._refuse(_UNSUPPORTED)

        stop: Any = given.get("eos_token_id", config.get("eos_token_id", []))
        self.stop_tokens: tuple[int, ...] = tuple(stop) if isinstance(stop, list) else (stop,)
        for token in self.stop_tokens:
            checks.integer(f"eos_token_id in {self._source}", token)
        self._defaults = {name: given[name] for name in _OBEYED if name in given}
        checks.flag(f"do_sample in {self._source}", given.get("do_sample", False))
        if given.get("do_sample"):
            self._defaults = {"temperature": given.get("temperature", 1.0), "top_k": 50} | self._defaults

    def request(self, ids: list[int], options: Mapping[str, Any]) -> Request:
        """`options` win over the checkpoint's settings."""
        defaults = {name: value for name, value in self._defaults.items() if name not in options}
        if "max_length" in self._given and "max_new_tokens" not in {*defaults, *options}:
            name = f"max_length in {self._source}, which counts the prompt unless max_new_tokens is given,"
            checks.integer(name, self._given["max_length"], len(ids) + 1)
            defaults["max_new_tokens"] = self._given["max_length"] - len(ids)
        if not options.get("temperature", defaults.get("temperature")):  # greedy, so filters are not read
            defaults = {key: x for key, x in defaults.items() if key not in ("top_k", "top_p", "min_p")}
        else:
            self._refuse(_UNSUPPORTED_IN_SAMPLING)
        try:
            Request(ids, **defaults)
        except (TypeError, ValueError) as error:
            raise ValueError(f"in {self._source}, {error}") from error
        return Request(ids, **defaults, **options)

    def _refuse(self, settings: Mapping[str, tuple[object, ...]]) -> None:
        for name, harmless in settings.items():
            if name in self._given and self._given[name] not in harmless:
                raise ValueError(
                    f"{name} is {self._given[name]!r} in {self._source}, which the engine cannot obey; "
                    "expected it to be absent"
                )


def _without_nulls(fields: Config) -> Config:
    return {name: value for name, value in fields.items() if value is not None}
