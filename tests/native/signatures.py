"""What programs and exported models rely on. `python -m tests.native.signatures` rewrites the pins.

A Python name is promised, and so pinned, only if the code of the README or a docs page shows it.
"""

import enum
import inspect
import re
from collections import ChainMap
from importlib import import_module
from pathlib import Path

from paddle.base import framework
from paddle.base.proto import framework_pb2

import paddle_fusion  # noqa: F401  (registers the ops)

ROOT = Path(__file__).parents[2]
PUBLIC_MODULES = [
    "",
    ".distributed",
    ".documents",
    ".engine",
    ".fusion_ops",
    ".integrations",
    ".models",
    ".nn",
    ".rotary",
]


def custom_ops():
    """Name -> signature."""
    ops = {}
    for op in framework.get_all_op_protos():
        if op.type.startswith("paddle_fusion_"):
            inputs, outputs = ([x.name for x in tensors] for tensors in (op.inputs, op.outputs))
            kind = framework_pb2.AttrType.Name
            attributes = [f"{x.name}: {kind(x.type).lower()}" for x in op.attrs if not x.extra]
            ops[op.type] = f"({', '.join(inputs + attributes)}) -> {', '.join(outputs)}"
    return dict(sorted(ops.items()))


def _parameters(function):
    signature = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<function (\S+) at \w+>", r"\1", text)


def _lines(name, thing):
    if isinstance(thing, enum.EnumMeta):
        return [f"{name}.{member}" for member in thing.__members__]
    if not inspect.isclass(thing):
        return [name + _parameters(thing) if callable(thing) else name]
    lines = [name + _parameters(thing.__init__ if "__init__" in vars(thing) else thing)]
    if ".integrations." in name:  # a rule is only constructed; `patch` calls its methods
        return lines
    bases = [vars(base) for base in thing.__mro__ if base.__module__.startswith("paddle_fusion")]
    own = {x: value for x, value in ChainMap(*bases).items() if not x.startswith("_") or x == "__call__"}
    methods = [x for x, value in own.items() if inspect.isroutine(value) or isinstance(value, property)]
    return lines + [line for x in sorted(methods) for line in _lines(f"{name}.{x}", getattr(thing, x))]


def documented(page):
    """The identifiers in a page's code blocks and code spans."""
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", page, re.S))))


def is_promised(name, pages):
    """One page shows a top-level name or both a class and its member. Calling a layer is its forward."""
    path = name.split(".")[1:]
    own = path[1:] if len(path) > 1 else path
    return any(set(own) - {"forward", "__call__"} <= page for page in pages)


def python_names():
    pages = [documented(path.read_text("utf-8")) for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
    modules = [import_module(f"paddle_fusion{suffix}") for suffix in PUBLIC_MODULES]
    named = [(f"{m.__name__}.{name}", getattr(m, name)) for m in modules for name in sorted(m.__all__)]
    lines = [line for name, thing in named for line in _lines(name, thing)]
    return [line for line in lines if is_promised(line.partition("(")[0], pages)]


PINS = {
    Path(__file__).with_name("custom_ops.txt"): lambda: [name + text for name, text in custom_ops().items()],
    Path(__file__).with_name("python_names.txt"): python_names,
}

if __name__ == "__main__":
    for path, lines in PINS.items():
        path.write_text("\n".join(lines()) + "\n")
