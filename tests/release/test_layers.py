"""A call goes one way: model, public operator, dispatch, backend, kernel. No layer imports one above it."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "paddle_fusion"

# From the top. A name may import itself and any name in a later row.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"testing"},
    {"__init__"},
    {"integrations"},
    {"server"},
    {"documents"},
    {"models"},
    {"engine"},
    {"fusion_ops"},
    {"nn"},
    {"rotary"},
    {"distributed"},
    {"backends"},
    {"ops"},
    {"core"},
    {"native"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports_of(path):
    """Every dotted name that the file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(path.relative_to(ROOT).parent.parts)
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def points_up(layer, name):
    top, second, *_ = *name.split("."), None
    if top != "paddle_fusion":
        return top in ("examples", "tests", "tools")
    target = second if second in DEPTH else "__init__"
    return target != layer and DEPTH[target] <= DEPTH[layer]


def test_every_module_has_a_layer():
    assert {layer_of(path) for path in PACKAGE.rglob("*.py")} == set(DEPTH)


def test_no_module_lies_loose_at_the_root():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}


def test_no_layer_imports_one_above_it():
    imports = [(path, name) for path in PACKAGE.rglob("*.py") for name in imports_of(path)]
    assert len(imports) > 100
    assert [f"{path}: {name}" for path, name in imports if points_up(layer_of(path), name)] == []


def test_kernels_include_neither_paddle_nor_the_bindings():
    files = [path for path in (ROOT / "custom_ops").rglob("*") if path.is_file()]
    kernels = [path for path in files if "bindings" not in path.parts]
    upward = re.compile(r'#include ["<](paddle|bindings)/')
    assert any(upward.search(path.read_text()) for path in files)
    assert [path for path in kernels if upward.search(path.read_text())] == []
