"""Symbolically executes a function's source, and rejects any statement that is not on the allow-list.

Branches that constant settings rule out are never entered, and every setting that is read is recorded as a
guard. The code cannot have side effects: it may assign only to local variables, and make only allow-listed
calls.
"""

from __future__ import annotations

import ast
import builtins
import operator
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import FunctionType
from typing import Any

from paddle_fusion.core.entries import MISSING
from paddle_fusion.core.origins import is_frameworks
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.verify import source
from paddle_fusion.integrations.verify.objects import Objects, Super
from paddle_fusion.integrations.verify.symbols import Keywords, Lazy, NotPlain, Pair, Raised, Unknown, Updated
from paddle_fusion.integrations.verify.values import Bound

_MOST_STEPS, _DEEPEST = 5000, 16
_BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


class Located(NotPlain):
    """With the line that it comes from."""


@dataclass
class _Frame:
    function: FunctionType  # whose source this is, or that encloses it
    variables: ChainMap[str, Any]


@dataclass
class _Closure:
    node: source.Definition
    frame: _Frame
    defaults: dict[str, object]


class _Return(Exception):
    pass


class Interpreter:
    def __init__(self, objects: Objects) -> None:
        self.objects, self.guards = objects, objects.guards
        objects.interpret = self.call
        self._steps = self._depth = 0

    def call(self, function: object, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, Bound):
            return self.call(function.function, [function.owner, *args], kwargs)
        if isinstance(function, _Closure):
            return self._enter(function.node, function.frame, function.defaults, args, kwargs)
        if not isinstance(function, FunctionType) or is_frameworks(function):
            return self.objects.call(function, args, kwargs)
        return self.run(function, args, kwargs)

    def run(self, function: FunctionType, args: list[Any], kwargs: dict[str, Any]) -> Any:
        guards = self.guards
        code = guards.attribute(function, "__code__")
        node = source.current_definition(function, code)
        if _declares_outer_names(node):  # on any branch, since the statement holds for the whole function
            raise NotPlain(f"{function.__name__} has a `global` or `nonlocal` statement")
        cells = guards.members(guards.attribute(function, "__closure__") or ())
        free = {
            name: guards.attribute(x, "cell_contents")
            for name, x in zip(code.co_freevars, cells, strict=True)
        }
        values = guards.members(guards.attribute(function, "__defaults__") or ())
        defaults = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(values), strict=False))
        defaults |= self.objects.entries(guards.attribute(function, "__kwdefaults__") or {})
        return self._enter(node, _Frame(function, ChainMap(free)), defaults, args, kwargs)

    def _enter(
        self,
        node: source.Definition,
        outer: _Frame,
        defaults: dict[str, object],
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        frame = _Frame(
            outer.function, outer.variables.new_child(self._bound(node.args, defaults, args, kwargs))
        )
        if self._depth == _DEEPEST:
            raise NotPlain("its calls are nested too deeply")
        self._depth += 1
        try:
            if isinstance(node, ast.Lambda):
                return self._value(node.body, frame)
            self._block(node.body, frame)
        except _Return as returned:
            return returned.args[0]
        finally:
            self._depth -= 1

    def _bound(
        self, taken: ast.arguments, defaults: dict[str, object], args: list[Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        positional = [x.arg for x in (*taken.posonlyargs, *taken.args)]
        names = [*positional, *(x.arg for x in taken.kwonlyargs)]
        given, extra = dict(zip(positional, args, strict=False)), tuple(args[len(positional) :])
        rest = Keywords({name: x for name, x in kwargs.items() if name not in names})
        self.objects.check_defaults(defaults, kwargs)
        variables = defaults | given | {name: x for name, x in kwargs.items() if name in names}
        too_many = (extra and not taken.vararg) or (rest and not taken.kwarg) or given.keys() & kwargs.keys()
        if too_many or not variables.keys() >= set(names):
            raise Raised(TypeError)
        variables |= {taken.vararg.arg: extra} if taken.vararg else {}
        variables |= {taken.kwarg.arg: rest} if taken.kwarg else {}
        return variables | {"super()": args[0] if args else None}

    # Statements

    def _block(self, statements: list[ast.stmt], frame: _Frame) -> None:
        for statement in statements:
            try:
                self._statement(statement, frame)
            except Located:
                raise
            except (NotPlain, Declined) as reason:
                raise Located(f"{reason} ({source.where(frame.function, statement.lineno)})") from None

    def _statement(self, node: ast.stmt, frame: _Frame) -> None:
        match node:
            case ast.Expr(value):
                self._value(value, frame)
            case ast.Assign(targets, value):
                found = self._value(value, frame)
                for target in targets:
                    self._assign(target, found, frame)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value, frame), frame)
            case ast.AugAssign(ast.Name() as target, op, value):
                old = self._value(target, frame)
                if isinstance(old, list | set | Pair):  # a caller may give a pair as a list
                    raise NotPlain(f"it changes a {type(old).__name__} in place")
                self._assign(target, self._binary(op, old, self._value(value, frame)), frame)
            case ast.AugAssign():
                raise NotPlain("it stores a value")
            case ast.Return(value):
                raise _Return(value and self._value(value, frame))
            case ast.If(test, [ast.Raise()] as body, []):
                self._block(body if self._check(test, frame) else [], frame)
            case ast.If(test, body, orelse):
                self._block(body if self._truth(test, frame) else orelse, frame)
            case ast.Assert(test):
                if not self._check(test, frame):
                    raise Raised(AssertionError)
            case ast.Raise(ast.Call(error) | (ast.Name() as error)):
                raise Raised(self._value(error, frame))
            case ast.For(target, members, body, []):
                for member in self.objects.iterate(self._value(members, frame)):
                    self._assign(target, member, frame)
                    self._block(body, frame)
            case ast.With([ast.withitem(ast.Call(function, args, keywords), None)], body):
                self.objects.require_neutral(
                    self._value(function, frame), *self._arguments(args, keywords, frame)
                )
                self._block(body, frame)
            case ast.Try(body, handlers, [], []):
                self._try(body, handlers, frame)
            case ast.FunctionDef(name, decorator_list=[]):
                frame.variables[name] = self._closure(node, frame)
            case ast.Delete(targets) if all(isinstance(x, ast.Name) for x in targets):
                pass  # it only frees memory
            case ast.Pass():
                pass
            case _:
                raise NotPlain(f"it has a statement that cannot be traced, {type(node).__name__}")

    def _assign(self, target: ast.expr, value: object, frame: _Frame) -> None:
        match target:
            case ast.Name(name):
                frame.variables[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                is_pair = isinstance(value, Updated) and not any(isinstance(x, ast.Starred) for x in targets)
                members = self.objects.members(value.pair if is_pair else value)  # type: ignore[attr-defined]
                for index, x in enumerate(targets):
                    if isinstance(x, ast.Starred):
                        end = len(members) - (len(targets) - index - 1)
                        members[index:end] = [members[index:end]]
                if len(members) != len(targets):
                    raise Raised(ValueError)
                for x, member in zip(targets, members, strict=True):
                    self._assign(x.value if isinstance(x, ast.Starred) else x, member, frame)
            case ast.Subscript(container, key):
                self.objects.store(self._value(container, frame), self._value(key, frame), value)
            case _:
                raise NotPlain("it stores a value")

    def _try(self, body: list[ast.stmt], handlers: list[ast.ExceptHandler], frame: _Frame) -> None:
        """Only round a lookup, as in a config's `__getattr__`. An operation may fail at one length alone."""
        before = self.objects.operations
        try:
            self._block(body, frame)
        except Raised as raised:
            caught = [
                x for x in handlers if not x.type or issubclass(raised.type, self._value(x.type, frame))
            ]
            if not caught or self.objects.operations > before:
                raise
            if not issubclass(raised.type, AttributeError | LookupError):  # it may be the tracer's own
                raise NotPlain(f"it catches a {raised.type.__name__}") from None
            self._block(caught[0].body, frame)
        finally:
            if self.objects.operations > before:
                raise NotPlain("it catches errors that depend on the call")

    def _check(self, test: ast.expr, frame: _Frame) -> bool:
        """A condition that can only raise. It may ask whether lengths are equal."""
        if (
            not isinstance(test, ast.Compare)
            or len(test.ops) > 1
            or type(test.ops[0]) not in (ast.Eq, ast.NotEq)
        ):
            return self._truth(test, frame)
        left, right = (self._value(x, frame) for x in (test.left, *test.comparators))
        return self.objects.are_equal(left, right) == isinstance(test.ops[0], ast.Eq)

    # Expressions

    def _truth(self, node: ast.expr, frame: _Frame) -> bool:
        return self.objects.truth(self._value(node, frame))

    def _value(self, node: ast.expr, frame: _Frame) -> Any:
        objects = self.objects
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise NotPlain("it is longer than any fused implementation")
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._variable(name, frame)
            case ast.Attribute(owner, name):
                return objects.attribute(self._value(owner, frame), name)
            case ast.Subscript(owner, key):
                return objects.item(self._value(owner, frame), self._value(key, frame))
            case ast.Slice(lower, upper, step):
                return slice(*(x and self._value(x, frame) for x in (lower, upper, step)))
            case ast.Tuple(members):
                return tuple(self._values(members, frame))
            case ast.List(members):
                return self._values(members, frame)
            case ast.Dict(keys, values) if all(keys):
                names = map(objects.plain, self._values(keys, frame))  # type: ignore[arg-type]
                return dict(zip(names, self._values(values, frame), strict=True))
            case ast.BinOp(left, op, right):
                return self._binary(op, self._value(left, frame), self._value(right, frame))
            case ast.UnaryOp(ast.Not(), operand):
                found = self._value(operand, frame)
                return found if isinstance(found, Unknown) else not objects.truth(found)
            case ast.UnaryOp(ast.USub(), operand):
                return objects.binary("mul", self._value(operand, frame), -1)
            case ast.UnaryOp(ast.Invert(), operand):
                return objects.operate("logical_not", [self._value(operand, frame)], {})
            case ast.BoolOp(op, [*firsts, last]):
                for first in firsts:
                    if objects.truth(found := self._value(first, frame)) == isinstance(op, ast.Or):
                        return found
                return self._value(last, frame)
            case ast.Compare(left, [op], [right]):
                return self._binary(op, self._value(left, frame), self._value(right, frame))
            case ast.Compare(left, ops, rights):
                pairs = pairwise(self._value(x, frame) for x in (left, *rights))
                return all(objects.truth(self._binary(op, *x)) for op, x in zip(ops, pairs, strict=True))
            case ast.IfExp(test, body, orelse):
                return self._value(body if self._truth(test, frame) else orelse, frame)
            case ast.NamedExpr(target, value):
                self._assign(target, found := self._value(value, frame), frame)
                return found
            case ast.ListComp(element, loops) | ast.GeneratorExp(element, loops):
                if any(isinstance(x, ast.NamedExpr) for x in ast.walk(node)):
                    raise NotPlain("it assigns within a comprehension")
                inner = _Frame(frame.function, frame.variables.new_child())
                outermost = objects.iterate(self._value(loops[0].iter, frame))  # at once, as in Python
                items = self._comprehension(element, loops, outermost, inner)
                return list(items) if isinstance(node, ast.ListComp) else Lazy(items)
            case ast.Lambda():
                return self._closure(node, frame)
            case ast.Call(ast.Name("super"), args, []) if self._variable("super", frame) is super:
                own = frame.variables.get("__class__"), frame.variables["super()"]
                return Super(*(self._values(args, frame) or own))
            case ast.Call(function, args, keywords):
                return self.call(self._value(function, frame), *self._arguments(args, keywords, frame))
        raise NotPlain(f"it has an expression that cannot be traced, {type(node).__name__}")

    def _values(self, nodes: list[ast.expr], frame: _Frame) -> list[Any]:
        values = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self.objects.members(self._value(node.value, frame))
            else:
                values.append(self._value(node, frame))
        return values

    def _arguments(
        self, args: list[ast.expr], keywords: list[ast.keyword], frame: _Frame
    ) -> tuple[list[Any], dict[str, Any]]:
        positional = self._values(args, frame)
        named: dict[str, Any] = {}
        for keyword in keywords:
            value = self._value(keyword.value, frame)
            named |= {keyword.arg: value} if keyword.arg else self.objects.entries(value)
        return positional, named

    def _variable(self, name: str, frame: _Frame) -> object:
        if name in frame.variables:
            return frame.variables[name]
        for scope in (frame.function.__globals__, vars(builtins)):
            if (value := self.guards.item(scope, name)) is not MISSING:
                return value
        raise Raised(NameError)

    def _binary(self, op: ast.AST, left: object, right: object) -> object:
        match op:
            case ast.Is() | ast.IsNot():
                return self.objects.are_identical(left, right) == isinstance(op, ast.Is)
            case ast.In() | ast.NotIn():
                return self.objects.contains(right, left) == isinstance(op, ast.In)
        if type(op) not in _BINARY:
            raise NotPlain(f"it has an operator that cannot be traced, {type(op).__name__}")
        return self.objects.binary(getattr(operator, _BINARY[type(op)]).__name__, left, right)

    def _comprehension(
        self, element: ast.expr, loops: list[ast.comprehension], members: Iterator[object], frame: _Frame
    ) -> Iterator[object]:
        loop, *inner = loops
        for member in members:
            self._assign(loop.target, member, frame)
            if not all(self._truth(test, frame) for test in loop.ifs):
                continue
            if inner:
                others = self.objects.iterate(self._value(inner[0].iter, frame))
                yield from self._comprehension(element, inner, others, frame)
            else:
                yield self._value(element, frame)

    def _closure(self, node: Any, frame: _Frame) -> _Closure:
        names = [x.arg for x in node.args.args]
        defaults = zip(reversed(names), reversed(self._values(node.args.defaults, frame)), strict=False)
        return _Closure(node, frame, dict(defaults))


@lru_cache(4096)
def _declares_outer_names(node: source.Definition) -> bool:
    return any(isinstance(x, ast.Global | ast.Nonlocal) for x in ast.walk(node))
