"""Finds and compiles a checkpoint's chat template, in the dialect of Jinja that Transformers runs."""

from __future__ import annotations

import json
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from paddle_fusion.models.folder import read_json


def template_source(folder: Path) -> str:
    """From the first file that has one, in Transformers' order. Of several named ones, the default."""
    for name in (
        "processor_config.json",
        "chat_template.json",
        "chat_template.jinja",
        "tokenizer_config.json",
    ):
        if not (path := folder / name).is_file():
            continue
        source = path.read_text("utf-8") if path.suffix == ".jinja" else read_json(path).get("chat_template")
        if isinstance(source, list):
            source = {entry.get("name"): entry.get("template") for entry in source}
        if isinstance(source, dict) and not (source := source.get("default")):
            raise ValueError(f'{path} has named chat templates; expected one that is named "default"')
        if source:
            return str(source)
    raise ValueError(f"{folder} has no chat template; expected chat_template.jinja or chat_template.json")


def compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    sandbox.globals |= {
        "raise_exception": _raise,
        "strftime_now": lambda format: datetime.now().strftime(format),
        "dict": lambda *args, **fields: dict(*args, **fields),  # the class's methods would change any dict
        "namespace": lambda *args, **fields: _PublicNamespace(dict(*args, **fields)),
    }
    try:
        return sandbox.from_string(source)
    except TemplateError as error:
        raise ValueError(f"cannot read the chat template: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. In a prompt it is only its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PublicNamespace(Namespace):
    """Takes no private name, through which a template could pose as another kind of object."""

    def __init__(self, fields: dict[str, object]) -> None:
        super().__init__()
        for name, value in fields.items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe in a namespace")
        super().__setitem__(name, value)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
