"""Checks an attention layer's `rotary_emb`, which the fused implementation still calls."""

from __future__ import annotations

import ast
import gc
import inspect
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace

from paddle import nn

from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.verify import known, source
from paddle_fusion.integrations.verify.guards import OF_EVERY_LAYER, PLAIN, Guards
from paddle_fusion.integrations.verify.twin import ROTARY
from paddle_fusion.nn.instance_method import InstanceMethod


def require_rotary(rotary: nn.Layer, guards: Guards) -> None:
    """A form calls it on another tensor than the layer does, so it may read only that tensor's dtype.

    Its settings and frequencies fix the tables' shape. Tables that it caches may grow, but not in width.
    """
    guards.skip(rotary)
    settings = [
        name for name, x in vars(rotary).items() if isinstance(x, PLAIN) and name not in OF_EVERY_LAYER
    ]
    for name in (*settings, *rotary._buffers):
        if "cache" not in name:
            guards.in_instance(rotary, name)
        elif rotary._buffers.get(name) is not None:
            guards.width(rotary, name)
    forward = guards.in_class(guards.type_of(rotary), "forward")
    while hasattr(forward, "__wrapped__"):
        if not isinstance(forward, FunctionType):
            raise Declined(f"the forward of its {ROTARY} is wrapped in a {type(forward).__name__}")
        if not source.is_frameworks(forward):
            name = f"{forward.__globals__['__name__']}.{forward.__qualname__}"
            known.require(name, source.fingerprint(source.definition(forward)))
        forward = vars(forward)["__wrapped__"]
    node = source.definition(forward)
    taken = [*node.args.posonlyargs, *node.args.args]
    x = taken[1].arg if len(taken) > 1 else None
    nodes = list(ast.walk(node))
    harmless = [
        y.value for y in nodes if isinstance(y, ast.Attribute) and y.attr in ("dtype", "place", "device")
    ]
    if x is None or any(isinstance(y, ast.Name) and y.id == x and y not in harmless for y in nodes):
        raise Declined(f"its {ROTARY} reads more of its input than the dtype")
    _checked_functions(rotary)


def require_unshared(rotary: nn.Layer, guards: Guards) -> None:
    """Guards are checked before it runs, so it must not write to an object that its attention has read."""
    held = {
        name: x for name, x in vars(rotary).items() if name not in OF_EVERY_LAYER and not isinstance(x, PLAIN)
    }
    private = {f"self.{name}" for name, x in held.items() if not any(map(guards.has_found, _held(x)))}
    if len(private) < len(held):
        own = [x for x in _checked_functions(rotary) if source.package_of(x) not in source.LIBRARIES]
        for function in map(source.definition, own):
            unshared = private | _new_locals(function)
            if any(_may_write_to_shared(node, unshared) for node in ast.walk(function)):
                raise Declined(f"its {ROTARY} writes to an object that it may share with its attention")


def _checked_functions(rotary: nn.Layer) -> set[FunctionType]:
    """All that the layer may run: its forward, and the functions and helper objects that it holds."""
    held = [x for x in _held(_used_attributes(rotary)) if not source.is_stock(x)]
    if any(isinstance(x, type) and not issubclass(x, tuple) for x in held):  # a copy would share it
        raise Declined(f"its {ROTARY} holds a class from outside itself")
    classes = [cls for x in (rotary, *held) for cls in type(x).__mro__ if not source.is_frameworks(cls)]
    entries = [type(rotary).forward, *held]
    entries += [vars(cls).get(name) for cls in classes for name in ("forward", "__call__")]
    seen: set[FunctionType] = set()
    for function in (inspect.unwrap(x) for x in entries if isinstance(x, FunctionType)):
        if not source.is_frameworks(function):
            _require_no_outside_state(function, classes, seen)
    return seen


def _used_attributes(rotary: nn.Layer) -> list[object]:
    """Not those that only `__init__` names, such as the `rope_init_fn` that made its frequencies."""
    classes = [cls for cls in type(rotary).__mro__ if not source.is_frameworks(cls)]
    methods = [
        x for cls in classes for name, x in vars(cls).items() if name != "__init__" and hasattr(x, "__get__")
    ]
    functions = [x.fget if isinstance(x, property) else getattr(x, "__func__", x) for x in methods]
    if any(source.package_of(cls) in source.LIBRARIES for cls in classes) or any(
        not source.is_frameworks(x) for x in functions if hasattr(x, "__wrapped__")
    ):
        return _members(rotary)  # a library's decorator may name them
    definitions = [source.definition(inspect.unwrap(x)) for x in functions if isinstance(x, FunctionType)]
    nodes = [y for x in definitions for y in ast.walk(x)]
    selves = {y.arg for x in definitions for y in (*x.args.posonlyargs, *x.args.args)[:1]}
    owners = [x.value for x in nodes if isinstance(x, ast.Attribute) and x.attr != "__dict__"]
    if any(isinstance(x, ast.Name) and x.id in selves and x not in owners for x in nodes):
        return _members(rotary)  # it hands itself to code that may name them
    text = " ".join(map(ast.unparse, definitions))
    return [
        x
        for name, x in vars(rotary).items()
        if name == "_sub_layers" or (name not in OF_EVERY_LAYER and name in text)
    ]


def _held(root: object) -> list[object]:
    """`root`, and all that it holds. A copy of it would share the functions among these."""
    found, seen = [root], {id(root)}
    for x in found:
        for member in _members(x):
            if id(member) not in seen and not isinstance(member, (*PLAIN, InstanceMethod)):
                seen.add(id(member))
                found.append(member)
    return found


def _members(x: object) -> list[object]:
    if isinstance(x, nn.Layer):
        return [y for name, y in vars(x).items() if name == "_sub_layers" or name not in OF_EVERY_LAYER]
    if isinstance(x, list | tuple | dict | set | partial | MethodType | SimpleNamespace):
        return [y for y in gc.get_referents(x) if y is not type(x)]
    return [] if source.is_frameworks(type(x)) else list(getattr(x, "__dict__", {}).values())


def _require_no_outside_state(function: FunctionType, classes: list[type], seen: set[FunctionType]) -> None:
    """Verification runs a copy of the layer, so it must change nothing that the copy shares with it."""
    if function in seen or (seen and source.package_of(function) in source.LIBRARIES):
        return
    seen.add(function)
    body = source.definition(function).body
    nodes = [y for part in (body if isinstance(body, list) else [body]) for y in ast.walk(part)]
    own = {y.id for y in nodes if isinstance(y, ast.Name) and isinstance(y.ctx, ast.Store)}
    own |= {*inspect.signature(function).parameters}
    if any(isinstance(y, ast.Global | ast.Nonlocal) or _written_by(y) - own for y in nodes):
        raise Declined(f"its {ROTARY} keeps something outside itself")
    if source.package_of(function) in source.LIBRARIES:
        return
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    values = [scope.get(y.id) for y in nodes if isinstance(y, ast.Name) and y.id not in own]
    values += [vars(x).get(y.attr) for y in nodes if isinstance(y, ast.Attribute) for x in classes]
    for value in (*values, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if isinstance(value, FunctionType) and not source.is_frameworks(inspect.unwrap(value)):
            _require_no_outside_state(inspect.unwrap(value), classes, seen)
        elif not (_is_stateless(value) or any(value is x for x in classes)):
            raise Declined(f"its {ROTARY} uses a {type(value).__name__} from outside itself")


def _is_stateless(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_stateless, value))
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in ("paddle", "numpy", "math")
    return isinstance(value, PLAIN) or (callable(value) and source.is_frameworks(value))


def _may_write_to_shared(node: ast.AST, private: set[str]) -> bool:
    """As `config.scale = ...` does. Its own attributes, `private` objects and tensors' slices do not."""
    match node:
        case ast.Name(name):
            return name == "setattr"
        case ast.Attribute(owner, _, ast.Store()):
            return ast.unparse(owner) != "self"
        case ast.Subscript(ast.Name(), ast.Slice() | ast.Tuple(), ast.Store()):
            return False
        case ast.Subscript(owner, _, ast.Store()) | ast.Attribute(owner, "update" | "setdefault" | "pop"):
            return ast.unparse(owner) not in private
    return False


def _new_locals(function: ast.AST) -> set[str]:
    """Those that only ever name an object which the function has made, and so are no aliases."""
    nodes = list(ast.walk(function))
    new = [y for x in nodes if isinstance(x, ast.Assign) and _is_new(x.value) for y in x.targets]
    bound = [x for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    others = {x.id for x in bound if x not in new} | {x.arg for x in nodes if isinstance(x, ast.arg)}
    return {x.id for x in bound} - others


def _is_new(value: ast.expr) -> bool:
    if isinstance(value, ast.Call):
        name = ast.unparse(value.func)
        return name.startswith(("paddle.", "np.")) or name.endswith((".clone", ".copy", ".astype"))
    return isinstance(value, ast.List | ast.Dict | ast.ListComp | ast.BinOp)


def _written_by(node: ast.AST) -> set[str]:
    """{"a"} for the target of `a.b[0] = ...`."""
    if not (isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)):
        return set()
    while isinstance(node, ast.Attribute | ast.Subscript) and getattr(node, "attr", "") != "__class__":
        node = node.value
    return {node.id if isinstance(node, ast.Name) else ""}
