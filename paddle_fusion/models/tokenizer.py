"""Loads a checkpoint's tokenizer.json, plus the added and special tokens from its other tokenizer files."""

from __future__ import annotations

from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from paddle_fusion.models.folder import read_json

_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its named tokens, such as `bos_token`."""
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library has no class of its own
        raise ValueError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()

    settings = read_json(folder / "tokenizer_config.json")
    if settings.get("split_special_tokens"):
        raise ValueError(
            "split_special_tokens is set in tokenizer_config.json; expected special tokens whole"
        )
    if settings.get("add_prefix_space") and tokenizer.encode("a", add_special_tokens=False).tokens == ["a"]:
        raise ValueError("add_prefix_space is set in tokenizer_config.json; expected tokenizer.json to agree")
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    if (added := settings.get("added_tokens_decoder")) is None:  # the older layout
        settings |= read_json(folder / "special_tokens_map.json")
        listed = read_json(folder / "added_tokens.json")
        added = {index: {"content": text} for text, index in listed.items() if text not in known}
    in_order = [added[index] for index in sorted(added, key=int)]
    tokenizer.add_tokens([AddedToken(**{key: x[key] for key in _TOKEN_FIELDS if key in x}) for x in in_order])

    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = {
        name: _content(token)
        for name, token in (settings | (extra if isinstance(extra, dict) else {})).items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }
    special = [*named.values(), *map(_content, extra if isinstance(extra, list) else [])]
    known |= {fields["content"] for fields in settings.get("added_tokens_decoder", {}).values()}
    tokenizer.add_special_tokens([text for text in special if text not in known])
    return tokenizer, named


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]
