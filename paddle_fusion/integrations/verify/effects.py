"""Shows that a layer changes only its own attributes, and reads only the dtype and device of its input.

This reads every branch of the layer's source, and does not run it. It rests on three rules:

- The layer and its input are never stored or returned, so the names that hold them are always known.
- The only stores are to local variables and to the layer's attributes.
- Each call is to a function that is checked in turn, or to one that the lists below name.
"""

from __future__ import annotations

import ast
import builtins
import dis
import enum
import inspect
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import NoReturn, TypeGuard

import paddle
from paddle import Tensor, nn

from paddle_fusion.core.entries import MISSING
from paddle_fusion.core.origins import is_frameworks, is_original, is_stock, nested, package_of, unwrapped
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.verify import source
from paddle_fusion.integrations.verify.guards import OF_EVERY_LAYER, PLAIN, Guards

# Functions of Paddle, NumPy, `math` and Python, and methods of their values, that change nothing.
_PURE = set(
    """
    abs absolute all any arange array astype atleast_2d auto_cast bfloat16 bmm bool broadcast_to cast cat
    ceil chunk clamp clip clone concat concatenate contiguous copy cos cpu cumsum detach dim divide einsum
    embedding enumerate exp expand expand_as flatten flip float float32 float64 floor full full_like gather
    get get_default_dtype get_device half in_dygraph_mode index_select int isinstance item items keys len
    linspace list log log2 logspace long matmul max maximum min minimum multiply no_grad no_grad_ numel ones
    ones_like outer permute pow power range reciprocal repeat repeat_interleave reshape reversed round shape
    sin size split sqrt squeeze stack str sum tile to to_tensor tolist transpose tuple type_as unbind
    unsqueeze values view where zeros zeros_like zip
    """.split()  # noqa: SIM905
)
# Syntax that does nothing but evaluate its parts, or assign to them.
_SYNTAX = (
    *(ast.Assign, ast.Return, ast.Expr, ast.Pass, ast.Assert, ast.Raise, ast.With, ast.withitem),
    *(ast.If, ast.IfExp, ast.For, ast.While, ast.Break, ast.Continue),
    *(ast.Name, ast.Constant, ast.JoinedStr, ast.FormattedValue, ast.NamedExpr, ast.Subscript, ast.Slice),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
    *(ast.Tuple, ast.List, ast.Dict, ast.Starred, ast.ListComp, ast.GeneratorExp, ast.comprehension),
    ast.expr_context,
)
_CONTAINERS = (tuple, list, dict, OrderedDict)
# A config's special methods that need no check: they write or construct, or `dataclass` generates them.
_UNCHECKED = (
    *("__init__", "__post_init__", "__new__", "__getnewargs__", "__deepcopy__", "__replace__"),
    *("__setattr__", "__delattr__", "__setitem__", "__delitem__", "__repr__", "__eq__", "__hash__"),
)


class _Role(enum.Enum):
    LAYER = enum.auto()
    INPUT = enum.auto()


@dataclass
class _Scope:
    function: FunctionType
    roles: dict[str, _Role]  # of its parameters
    outer: dict[str, object]  # the globals and the free variables that it names
    inner: set[str]  # the functions that it defines
    line: int = 0


class Effects:
    """`check` raises `Declined` with what the layer does, such as "calls print". It guards the code."""

    def __init__(self, layer: nn.Layer, guards: Guards) -> None:
        self.layer, self.guards, self.cls = layer, guards, guards.type_of(layer)
        self._functions: set[tuple[object, ...]] = set()
        self._values: dict[int, object] = {}  # that a variable may hold, apart from those that it computes
        self._names: set[str] = set()  # of the attributes that it reads from those
        self._stored: set[str] = set()
        self._called: set[str] = set()
        self._has_augmented_assignment = False

    def check(self) -> set[str]:
        """The attributes that the layer may assign."""
        for name in ("__call__", "__getattr__", "__getattribute__", "__setattr__", "register_buffer"):
            if not is_original(self.guards.in_class(self.cls, name), name):
                raise Declined(f"has a {name} of its own")
        self._function(self.guards.in_class(self.cls, "forward"), [_Role.LAYER, _Role.INPUT], {})
        checked = None
        while checked != (found := (len(self._values), len(self._names))):  # checking a value may find more
            checked = found
            for value in list(self._values.values()):
                self._value(value)
        if self._stored & self._called:
            raise Declined(f"replaces its own {min(self._stored & self._called)}")
        if self._has_augmented_assignment and any(isinstance(x, list) for x in self._values.values()):
            raise Declined("has an augmented assignment, which may change a list in place")
        return self._stored

    def _function(self, function: object, roles: list[_Role | None], named: dict[str, _Role | None]) -> None:
        """`roles` and `named` are those of its arguments."""
        function = _undecorated(function)
        if not _is_readable(function):
            raise Declined(
                f"may call {getattr(function, '__name__', 'a function')}, which cannot be followed"
            )
        code = self.guards.attribute(function, "__code__")
        given = {**dict(zip(code.co_varnames[: code.co_argcount], roles, strict=False)), **named}
        own = {name: role for name, role in given.items() if role}
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if any(roles[code.co_argcount :]) or not own.keys() <= set(parameters):
            raise Declined(f"hands itself or its input to {function.__qualname__} among unnamed arguments")
        if (key := (function, *sorted(own.items()))) in self._functions:
            return
        self._functions.add(key)
        self._hold([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])
        try:
            node = source.current_definition(function, code)
        except Declined as reason:
            raise Declined(f"cannot be read: {reason}") from None
        body = node.body if isinstance(node.body, list) else [node.body]
        nodes = [y for x in body for y in ast.walk(x)]
        inner = {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
        inner -= {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        self._visit(body, _Scope(function, own, self._outer(function), inner - set(parameters)))

    def _outer(self, function: FunctionType) -> dict[str, object]:
        code, scopes = function.__code__, (function.__globals__, vars(builtins))
        steps = (y for x in nested(code) for y in dis.get_instructions(x))
        names = {x.argval for x in steps if x.opname == "LOAD_GLOBAL"}
        found = {name: self.guards.item(scopes[name not in scopes[0]], name) for name in sorted(names)}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        return found | {name: self.guards.attribute(cell, "cell_contents") for name, cell in cells}

    def _visit(self, nodes: Iterable[ast.AST | None], scope: _Scope) -> None:
        for node in filter(None, nodes):
            scope.line = getattr(node, "lineno", scope.line)
            self._node(node, scope)

    def _node(self, node: ast.AST, scope: _Scope) -> None:
        match node:
            case ast.Call():
                self._call(node, scope)
            case ast.Attribute(_, name) | ast.Name(name) if name.startswith("__"):  # Python may mangle it
                _refuse(f"reads {name}", scope)
            case ast.Attribute(owner, name) if _role(owner, scope) is _Role.INPUT:
                if name not in ("dtype", "place", "device") or not isinstance(node.ctx, ast.Load):
                    _refuse("reads more of its input than the dtype", scope)
            case ast.Attribute(owner, name, ast.Store()) if _role(owner, scope) is _Role.LAYER:
                self._store(name, scope)
            case ast.Attribute(owner, name, ast.Load()) if _role(owner, scope) is _Role.LAYER:
                self._read(name)
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                _refuse("stores a value elsewhere than in an attribute of its own", scope)
            case ast.Name() if role := _role(node, scope):
                deed = "hands itself on" if role is _Role.LAYER else "reads more of its input than the dtype"
                _refuse(deed, scope)
            case ast.Name() | ast.Attribute() if (value := self._resolved(node, scope)) is not MISSING:
                self._hold([value])
            case ast.Attribute(owner, name):
                self._names.add(name)
                self._visit([owner], scope)
            case ast.AugAssign(target, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.Pow(), value):
                self._has_augmented_assignment = True
                if isinstance(target, ast.Attribute):
                    self._read(target.attr)
                self._visit([target, value], scope)
            case ast.FunctionDef(name, taken, body, []) if not scope.roles.keys() & {
                name,
                *(x.arg for x in ast.walk(taken) if isinstance(x, ast.arg)),
            }:
                self._visit([*taken.defaults, *taken.kw_defaults, *body], scope)
            case ast.AnnAssign(target, _, value):
                self._visit([target, value], scope)
            case _ if isinstance(node, _SYNTAX):
                self._visit(ast.iter_child_nodes(node), scope)
            case _:
                _refuse(f"has code that cannot be followed, {type(node).__name__}", scope)

    def _resolved(self, node: ast.expr, scope: _Scope) -> object:
        """What a global stands for, or a dotted name in a module or a class. Otherwise MISSING."""
        if isinstance(node, ast.Attribute):
            owner = self._resolved(node.value, scope)
            is_namespace = isinstance(owner, ModuleType | type)
            return self.guards.in_namespace(owner, node.attr) if is_namespace else MISSING  # type: ignore[arg-type]
        return scope.outer.get(node.id, MISSING) if isinstance(node, ast.Name) else MISSING

    def _call(self, node: ast.Call, scope: _Scope) -> None:
        bound: list[_Role | None] = []
        match node.func, node.args:
            case ast.Attribute(owner, "register_buffer"), [ast.Constant(str() as name), *_] if (
                _role(owner, scope) is _Role.LAYER
            ):
                self._store(name, scope)
                return self._pure_call(node, scope)
            case ast.Name(name), [owner, ast.Constant(str() as attribute), *rest] if any(
                scope.outer.get(name) is x for x in (getattr, hasattr)
            ):
                return self._visit([ast.Attribute(owner, attribute, ast.Load()), *rest], scope)
            case ast.Attribute(owner, name), _ if _role(owner, scope) is _Role.LAYER:
                self._called.add(name)
                if (function := self.guards.in_instance(self.layer, name)) is MISSING:
                    function, bound = _unbound(self.guards.in_class(self.cls, name))
            case ast.Attribute(ast.Call(ast.Name("super"), []), name), _ if self._is_method(scope):
                self.guards.guard_super(self.cls, name)
                bases = self.cls.__mro__[self.cls.__mro__.index(scope.outer["__class__"]) + 1 :]  # type: ignore[arg-type]
                base = next((x for x in bases if name in vars(x)), object)
                function, bound = _unbound(self.guards.in_class(base, name))
            case ast.Name(name), _ if name in scope.inner:
                return self._pure_call(node, scope)
            case callee, _ if (function := self._resolved(callee, scope)) is not MISSING:
                function = _unbound(function)[0]
            case ast.Attribute(_, name) as method, _ if name in _PURE:
                self._visit([method], scope)
                return self._pure_call(node, scope)
            case callee, _:
                _refuse(f"calls {ast.unparse(callee)}", scope)
        if _is_pure(function) and not bound:  # `Layer.to`, unlike `Tensor.to`, works in place
            return self._pure_call(node, scope)
        if not _is_readable(function):
            _refuse(f"calls {ast.unparse(node.func)}", scope)
        arguments = [*node.args, *(x.value for x in node.keywords)]
        is_spread = any(isinstance(x, ast.Starred) for x in node.args)  # so that positions are not known
        passed = [*node.args * (not is_spread), *(x.value for x in node.keywords if x.arg)]
        self._visit([x for x in arguments if not (x in passed and _role(x, scope))], scope)
        named = {x.arg: _role(x.value, scope) for x in node.keywords if x.arg}
        return self._function(function, [*bound, *(_role(x, scope) for x in node.args)], named)

    def _pure_call(self, node: ast.Call, scope: _Scope) -> None:
        if any(x.arg in ("out", None) for x in node.keywords):
            _refuse("may write to an argument", scope)
        self._visit([*node.args, *(x.value for x in node.keywords)], scope)

    def _is_method(self, scope: _Scope) -> bool:
        """Whether `super()` there stands for the layer."""
        first = scope.function.__code__.co_varnames[:1]
        is_usual = scope.outer.get("super") is super and scope.outer.get("__class__") in self.cls.__mro__
        return is_usual and [scope.roles.get(x) for x in first] == [_Role.LAYER]

    def _store(self, name: str, scope: _Scope) -> None:
        is_special = name in OF_EVERY_LAYER or name.startswith("__") or name == "forward"
        if is_special or hasattr(type(self.guards.in_class(self.cls, name)), "__get__"):
            _refuse(f"assigns to its {name}", scope)
        self._stored.add(name)

    def _read(self, name: str) -> None:
        """An attribute of the layer. Its value is not guarded, since the layer may replace it."""
        if type(in_class := self.guards.in_class(self.cls, name)) is property:
            self._function(in_class.fget, [_Role.LAYER], {})
        elif hasattr(type(in_class), "__get__"):
            raise Declined(f"reads {name} through a {type(in_class).__name__}")
        else:
            self._hold([getattr(self.layer, name, None)])

    def _hold(self, values: Iterable[object]) -> None:
        self._values.update({id(x): x for x in values if not isinstance(x, (*PLAIN, Tensor))})

    def _value(self, value: object) -> None:
        """Checks the code that reading or calling it may run, and holds what may be read from it."""
        if _is_pure(value) or value is Tensor or value is dict:
            return
        if isinstance(value, FunctionType):
            return self._function(value, [], {})
        cls, fields = type(value), getattr(type(value), "_fields", ())  # a named tuple's
        bases = [x for x in cls.__mro__ if not source.is_trusted(x)]
        native = next(x for x in cls.__mro__ if is_frameworks(x))
        if native not in (object, SimpleNamespace, *_CONTAINERS):
            raise Declined(f"uses a {cls.__name__}")
        if isinstance(value, _CONTAINERS):
            self._hold([*value, *(dict.values(value) if isinstance(value, dict) else ())])
        self._hold(x for name, x in getattr(value, "__dict__", {}).items() if name in self._names)
        for name, member in (x for base in bases for x in vars(base).items()):
            if name in self._names and (inspect.ismemberdescriptor(member) or name in fields):
                self._hold([getattr(value, name, None)])
            elif name in self._names or (
                name.startswith("__") and callable(member) and name not in _UNCHECKED
            ):
                self._hold([member.fget if isinstance(member, property) else _unbound(member)[0]])
        return None


def _role(node: ast.expr, scope: _Scope) -> _Role | None:
    return scope.roles.get(node.id) if isinstance(node, ast.Name) else None


def _unbound(member: object) -> tuple[object, list[_Role | None]]:
    """A class's function, and the roles of the arguments that binding it to the layer adds."""
    if type(member) is staticmethod:
        return member.__func__, []
    return member, [_Role.LAYER]


def _undecorated(function: object) -> object:
    """Without Paddle's decorators, such as `no_grad()` and `auto_cast(False)`."""
    wrapped = getattr(function, "__wrapped__", None)
    if not (wrapped and isinstance(function, FunctionType) and is_frameworks(function)):
        return function
    held = [x.cell_contents for x in function.__closure__ or () if x.cell_contents is not wrapped]
    # A context manager keeps its generator function in `func`.
    is_paddles = all(is_frameworks(getattr(x, "func", x)) for x in held)
    return _undecorated(wrapped) if is_paddles else function


def _is_readable(function: object) -> TypeGuard[FunctionType]:
    return isinstance(function := _undecorated(function), FunctionType) and not is_frameworks(function)


def _is_pure(function: object) -> bool:
    if function is paddle.to_tensor:
        return is_stock(function, "to_tensor")  # PaddleFormers replaces it
    if isinstance(function, type) and issubclass(function, Exception):
        return is_frameworks(function)
    is_listed = (
        callable(function)
        and not isinstance(function, MethodType)
        and getattr(function, "__name__", "").lstrip("_") in _PURE
    )
    return is_listed and all(
        package_of(x) in ("paddle", "numpy", "math", "builtins") for x in unwrapped(function)
    )


def _refuse(deed: str, scope: _Scope) -> NoReturn:
    raise Declined(f"{deed} ({source.where(scope.function, scope.line)})")
