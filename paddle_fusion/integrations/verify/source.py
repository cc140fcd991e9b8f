"""Finds a function's source and its fingerprint."""

from __future__ import annotations

import ast
import hashlib
import linecache
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType

from paddle_fusion.core.origins import is_frameworks, nested, package_of
from paddle_fusion.integrations.forms.form import Declined

Definition = ast.FunctionDef | ast.Lambda

LIBRARIES = ("paddlex", "paddleformers")  # each has a module of the same name in `integrations`
_NOT_CODE = ("annotation", "returns", "type_comment", "kind")


def is_trusted(thing: object) -> bool:
    """Whether the framework or one of the libraries defines it."""
    return is_frameworks(thing) or package_of(thing) in LIBRARIES


def where(function: FunctionType, line: int) -> str:
    path = function.__code__.co_filename
    return f"{Path(path).name}:{line}, `{linecache.getline(path, line).strip()}`"


def definition(function: FunctionType) -> Definition:
    code = function.__code__
    found = _definitions(_text(function)).get((code.co_name, code.co_firstlineno), ())
    if len(found) != 1:
        raise Declined(f"there is no source for {function.__qualname__}")
    return found[0]


@lru_cache(4096)
def current_definition(function: FunctionType, code: CodeType) -> Definition:
    """The definition of `code`, the function's own, unless its file has been edited since it was loaded."""
    node, key = definition(function), (code.co_name, code.co_firstlineno)
    compiled = [x for x in _compiled(_text(function)) if (x.co_name, x.co_firstlineno) == key]
    # A test runner rewrites assertions, under names that no source can have.
    is_rewritten = not __debug__ or not all(map(str.isidentifier, code.co_names))
    if not is_rewritten and _summary(code) not in map(_summary, compiled):
        raise Declined(f"the source of {function.__qualname__} has changed since it was loaded")
    return node


def fingerprint(node: ast.AST) -> str:
    """It ignores comments, layout, docstrings and annotations, and is the same in every Python version."""
    return hashlib.sha256(" ".join(_tokens(node)).encode()).hexdigest()[:16]


def _text(function: FunctionType) -> str:
    path = function.__code__.co_filename
    linecache.checkcache(path)
    return "".join(linecache.getlines(path, function.__globals__))


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements(child)


@lru_cache(64)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


@lru_cache(64)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    found: dict[tuple[str, int], list[Definition]] = defaultdict(list)
    for node in (ast.walk if "lambda" in text else _statements)(_parsed(text)):
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(x.lineno for x in node.decorator_list)])
            found[node.name, first_line].append(node)
        elif isinstance(node, ast.Lambda):
            found["<lambda>", node.lineno].append(node)
    return found


@lru_cache(16)
def _compiled(text: str) -> list[CodeType]:
    return list(nested(compile(_parsed(text), "", "exec", dont_inherit=True)))


def _summary(code: CodeType) -> list[tuple[object, ...]]:
    """Its names and numbers. The bytecode itself differs between a module and a notebook's cell."""
    numbers = [[x for x in part.co_consts if isinstance(x, int | float)] for part in nested(code)]
    return [(part.co_names, part.co_varnames, x) for part, x in zip(nested(code), numbers, strict=True)]


def _tokens(node: object) -> Iterator[str]:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, list):
        for member in node:
            yield from _tokens(member)
    elif isinstance(node, ast.Constant):
        yield repr(node.value)
    elif isinstance(node, ast.JoinedStr):  # Python 3.12 cuts its text up differently
        yield from _tokens([x.value for x in node.values if isinstance(x, ast.FormattedValue)])
    elif isinstance(node, ast.AST):
        yield f"{type(node).__name__}("
        for name, value in ast.iter_fields(node):
            if name not in _NOT_CODE and value is not None and value != []:
                yield f"{name}="
                yield from _tokens(value)
        yield ")"
    else:
        yield repr(node)
