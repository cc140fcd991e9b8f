"""Verifies plain code: a forward whose trace uses only allowed operations and matches a fused formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import paddle
from paddle import Tensor, nn

from paddle_fusion.integrations.forms.form import Call, Form, Signature, forwards_parameters
from paddle_fusion.integrations.forms.tables import is_pair
from paddle_fusion.integrations.overrides import is_hooked, unhooked_copy
from paddle_fusion.integrations.verify import formula as f
from paddle_fusion.integrations.verify.case import Case, described
from paddle_fusion.integrations.verify.guards import PLAIN, Guards
from paddle_fusion.integrations.verify.interpreter import Interpreter
from paddle_fusion.integrations.verify.known import require_stock_cache
from paddle_fusion.integrations.verify.objects import Objects
from paddle_fusion.integrations.verify.operations import run
from paddle_fusion.integrations.verify.probes import Probe
from paddle_fusion.integrations.verify.rotary import require_rotary
from paddle_fusion.integrations.verify.symbols import (
    KEYS,
    QUERIES,
    ROWS,
    Argument,
    Cache,
    Length,
    NotPlain,
    Pair,
    Raised,
    Traced,
    Updated,
    may_be_absent,
    traced,
)
from paddle_fusion.integrations.verify.twin import ROTARY, is_projection, matrix_shape
from paddle_fusion.integrations.verify.values import LayerIndex
from paddle_fusion.nn.model_linears import why_not_plain

_HALF = (paddle.bfloat16, paddle.float16)


class Part(Protocol):
    """A sublayer that has been verified already."""

    signature: Signature
    form: Form  # that its parent's forms are made of

    def case_for(self, layer: nn.Layer, call: Call, dtype: paddle.dtype, training: bool) -> Case | None: ...


@dataclass
class Finding:
    forms: list[Form]  # that have the forward's formula
    conditions: dict[str, object]
    dtypes: set[paddle.dtype]
    reads_training: bool
    reads_mode: bool
    compares_dtypes: bool
    promoting: set[str]
    uses_weights: bool


@dataclass
class Subject:
    layer: nn.Layer
    signature: Signature
    guards: Guards
    part: Callable[[nn.Layer], Part | None]
    altered: set[tuple[int, str]]  # as in `Twin`

    def traced(self, forms: Sequence[Form], probe: Probe, training: bool) -> Finding:
        """Raises `NotPlain`, or `Raised` if the forward refuses such a call."""
        with paddle.no_grad():
            given = [x.arguments(forms[0], paddle.empty([1])) for x in probe.for_tracing()]
            trace = _Trace(self, forms[0], given, paddle.float32, training)
            matched = trace.forms_among(forms)
            self._require_harmless_aliases()
            traces = dict.fromkeys((paddle.float32, *_HALF), trace)
            for dtype in _HALF if trace.reads_dtype else ():
                traces[dtype] = other = _Trace(self, forms[0], given, dtype, training)
                if not other.repeats(trace, matched):
                    del traces[dtype]
            served = set(traces.values())  # a branch on the dtype may ask more in one of them
            if self.guards.aliased and any(x.reads_training for x in served):  # a probe sets only its copy's
                raise NotPlain("it reads `training`, and reaches a layer through a container or a closure")
            return Finding(
                matched,
                {name: value for x in served for name, value in x.conditions.items()},
                set(traces),
                reads_training=any(x.reads_training for x in served),
                reads_mode=any(x.reads_mode for x in served),
                compares_dtypes=any(x.compares_dtypes for x in served),
                promoting=trace.promoting_arguments(matched),
                uses_weights=any(x.uses_weights(matched) for x in served),
            )

    def _require_harmless_aliases(self) -> None:
        """A copy of the layer would reach the real ones, and so run their hooks or change their state."""
        reached = {x for held in self.guards.aliased for x in nn.Layer.sublayers(held, include_self=True)}
        if any(map(is_hooked, reached)):
            raise NotPlain("it reaches a hooked layer through a container or a closure")
        if reached and any(
            x._sub_layers.get(ROTARY) in reached for x in nn.Layer.sublayers(self.layer, True)
        ):
            raise NotPlain(f"it reaches its {ROTARY} through a container, a closure or a saved method")


class _Trace(Objects):
    def __init__(
        self, subject: Subject, form: Form, given: list[dict[str, Any]], dtype: paddle.dtype, training: bool
    ) -> None:
        super().__init__(subject.guards, dtype, training)
        self.subject, self.layer, self.form, self.given = subject, subject.layer, form, given
        self.symbols = {name: self._symbol(name, x, given[1][name]) for name, x in given[0].items()}
        self.called: list[str] = []
        self.hands_out = isinstance(self.symbols.get("past_key_value"), Cache)  # more than its output
        self.promoting: set[str] | None = None  # those of attention, as a part
        self.gives_weights, self.got_weights = True, False  # of attention, as a part
        self.tables = (
            list(x) if isinstance(x := self.symbols.get(getattr(form, "positions", "")), Pair) else []
        )

    def _symbol(self, name: str, first: Any, second: Any) -> Any:
        is_source = name == getattr(self.form, "positions", None) and name != "position_ids"
        if name not in ("x", "attention_mask", "past_key_value") and not is_source:
            return Argument(name, described(first), name in self.subject.signature.in_kwargs)
        if isinstance(first, list | tuple):
            formula = f.TABLE if is_source else f.PAST
            return self._pair(name, formula, first, second)
        if not isinstance(first, Tensor):
            return None if first is None else Cache()
        if name == "attention_mask":  # so that scores hold only what the code itself adds
            first, second = paddle.zeros_like(first), paddle.zeros_like(second)
        return Traced(
            (first, second), {"x": f.INPUT, "attention_mask": f.MASK}.get(name, f.ANGLES), self.dtype
        )

    def _pair(self, name: str, formula: f.Formula, first: Sequence[Tensor], second: Sequence[Tensor]) -> Pair:
        runs = enumerate(zip(first, second, strict=True))
        return Pair(Traced(both, formula, self.dtype, f"{name}[{index}]") for index, both in runs)

    def forms_among(self, forms: Sequence[Form]) -> list[Form]:
        Interpreter(self)
        signature = self.subject.signature
        result = self.forward(self.layer, [self.symbols["x"]], signature.spell(self.symbols))
        output, *others = self._tensors(result)
        self.note_step("return", result, [])
        self.hands_out |= bool(others)
        if any(x.dtype != self.dtype for x in (output, *others)):
            raise NotPlain("its result has another dtype than its input")
        call = signature.bind((self.given[0]["x"],), signature.spell(self.given[0]))
        returned = {x.formula for x in others}
        matched = [
            form
            for form in forms
            if any(x.output == output.formula and returned <= set(x.others) for x in form.formulas(call))  # type: ignore[arg-type]
        ]
        if not matched:
            raise NotPlain(
                f"it computes {output.formula!s:.300}, or returns more, "
                "which differs from the fused implementation"
            )
        is_attention = getattr(self.form, "attention", None) is self.form  # a block's form calls no rotary
        is_turned_by_ids = is_attention and getattr(self.form, "positions", None) == "position_ids"
        if ROTARY in self.called and not (is_turned_by_ids and self.given[0]["position_ids"] is not None):
            raise NotPlain(f"it calls {ROTARY}, which may keep state, and drops the result")
        called = [name for name in self.called if is_projection(self.layer._sub_layers[name])]
        if called and output.formula.is_scaled:  # type: ignore[union-attr]
            raise NotPlain("it scales its result")  # as to undo a factor that keeps float16 from overflowing
        for name, due in zip(called, [x for x in matched[0].members if x in called], strict=False):
            if name != due:  # seeded dropout in an adapter would draw other values
                self._require_plain(name, "has another order of calls for")
        return matched

    def repeats(self, first: _Trace, forms: list[Form]) -> bool:
        """Whether the forward takes the same steps as in that trace, which has these forms."""
        try:
            self.forms_among(forms)
        except (NotPlain, Raised):
            return False
        return self.steps == first.steps

    def promoting_arguments(self, forms: list[Form]) -> set[str]:
        """The mask and the tables, unless the forward casts back to 16 bits after either is float32."""
        if self.promoting is not None:
            return self.promoting
        names = [name for name in ("attention_mask", getattr(self.form, "positions", "")) if self._of(name)]
        may_cast = self.reads_dtype and not (self.compares_dtypes or self.hands_out)  # see `one_dtype`
        return {name for name in names if not (may_cast and self._casts_back(name, forms))}

    def _casts_back(self, name: str, forms: list[Form]) -> bool:
        other = _Trace(self.subject, self.form, self.given, paddle.float16, self.training)
        for x in other._of(name):
            x.dtype = paddle.float32
        return other.repeats(self, forms)

    def _of(self, name: str) -> list[Traced]:
        """The tensors in an argument."""
        symbol = self.symbols.get(name)
        return [x for x in (symbol if isinstance(symbol, Pair) else [symbol]) if isinstance(x, Traced)]

    def uses_weights(self, forms: list[Form]) -> bool:
        """Whether the forward, which has these forms, goes otherwise if its attention gives no weights."""
        if not self.got_weights:
            return False
        other = _Trace(self.subject, self.form, self.given, self.dtype, self.training)
        other.gives_weights = False
        try:
            found = other.forms_among(forms), other.steps, other.conditions
        except (NotPlain, Raised):
            return True
        return found != (forms, self.steps, self.conditions)

    def _tensors(self, result: object) -> list[Traced]:
        entries = list(result) if type(result) is tuple else [result]
        pairs = [x if isinstance(x, list | tuple) and len(x) == 2 else [x] for x in entries]
        values = [x for pair in pairs for x in pair if x is not None and not isinstance(x, Cache)]
        tensors = [x for x in values if isinstance(x, Traced)]
        if not isinstance(entries[0], Traced) or len(tensors) < len(values):
            raise NotPlain("it returns something that no fused implementation does")
        return tensors

    def attribute(self, owner: object, name: str) -> object:
        if (id(owner), name) in self.subject.altered:
            raise NotPlain(f"it reads {name}, which has another value in trial runs")
        return super().attribute(owner, name)

    def is_apart(self, layer: nn.Layer) -> bool:
        if layer is self.layer:
            return False
        name = self._name_of(layer)
        return (
            is_projection(layer)
            or name == ROTARY
            or (name in self.form.members and bool(self.subject.part(layer)))
        )

    def is_called(self, layer: nn.Layer) -> bool:
        return layer is not self.layer and (is_projection(layer) or self._name_of(layer) == ROTARY)

    def _name_of(self, layer: nn.Layer) -> str | None:
        name = next((name for name, x in self.layer._sub_layers.items() if x is layer), None)
        return name if name is not None and self.guards.in_instance(self.layer, name) is layer else None

    def call_apart(self, layer: nn.Layer, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = self._name_of(layer)
        if name is None or name in self.called:
            raise NotPlain("it calls a layer twice, or one that is not its own")
        self.called.append(name)
        self.note_step(name, [args, list(kwargs.items())], [])
        if name == ROTARY:
            return self._rotary(layer, *args, **kwargs)
        if not is_projection(layer):
            return self._part(layer, name, args, kwargs)
        if kwargs or len(args) != 1 or not isinstance(x := args[0], Traced) or x.formula is None:
            raise NotPlain(f"it calls {name} with more than its input")
        if x.dtype != self.dtype:
            raise NotPlain(f"it gives {name} another dtype")
        if x.formula == f.INPUT and x.formula.is_scaled:
            raise NotPlain(f"it scales the input of {name}")
        inputs, outputs = matrix_shape(layer)
        if x.shape[-1] != inputs:
            raise Raised(ValueError)
        if x.runs[0].shape[:-1] != self.symbols["x"].runs[0].shape[:-1]:
            self._require_plain(name, "reshapes the input of")
        formula = replace(f.applied(name, x.formula), is_scaled=False)  # so that a later factor shows
        return traced([*x.shape[:-1], outputs], formula, self.dtype)

    def _require_plain(self, name: str, deed: str) -> None:
        """A form would call the projection otherwise, which only a plain Linear cannot tell."""
        if why_not_plain(layer := self.layer._sub_layers[name]):
            raise NotPlain(f"it {deed} {name}, which is no plain Linear")
        self.guards.skip(layer)

    def _part(self, layer: nn.Layer, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        part: Any = self.subject.part(layer)
        symbolic = part.signature.bind(tuple(args), kwargs, False)
        if symbolic is None or not isinstance(x := symbolic.x, Traced) or x.formula is None:
            raise NotPlain(f"it calls {name} in a way that is not fused")
        if x.formula.is_scaled:  # no form does, and a norm shows it only on inputs as small as its eps
            raise NotPlain(f"it scales the input of {name}")
        if part.signature.is_wrapped and any(map(may_be_absent, kwargs.values())):
            raise NotPlain(f"it may omit an argument of {name}, whose decorator can tell")
        self.check_defaults(part.signature.defaults, kwargs)
        for key in part.form.arguments:  # the layer's form hands on only the layer's own arguments
            if isinstance(value := symbolic.get(key), PLAIN) and not isinstance(value, bool | None):
                raise NotPlain(f"its {name} gets {key}={value!r}")
            if isinstance(value, Argument) and value.name != key:
                raise NotPlain(f"its {name} gets {value.name} as {key}")
        call = part.signature.bind(
            tuple(self._concrete(value, x) for value in args),
            {key: self._concrete(value, x) for key, value in kwargs.items()},
        )
        case = part.case_for(layer, call, x.dtype, self.training)
        if case is None:  # then neither is such a call of this layer
            raise Raised(TypeError(f"{name} is not fused for it"))
        is_attention = hasattr(case.form, "positions")  # a block tries each of its forms
        if case.form != part.form and not is_attention:
            raise NotPlain(f"its {name} has other constants for an input of this rank")
        if x.dtype != self.dtype:
            raise NotPlain(f"it gives {name} another dtype")
        for key in case.conditions:
            self.are_identical(symbolic.get(key), None)
        self.guards.skip(layer)
        self.reads_training = self.reads_dtype = True
        self.reads_mode |= case.eager_only
        self.compares_dtypes |= case.one_dtype
        if is_attention:
            self.promoting = set(case.promoting)
        output, other = Traced(x.runs, f.applied(name, x.formula), x.dtype), Traced(x.runs, f.PAST, x.dtype)
        past = self.symbols.get("past_key_value")
        self.got_weights |= "tensor" in case.convention.results
        results = {
            "output": output,
            "cache": past if isinstance(past, Cache) else Pair((other, other)),
            "tensor": Traced(x.runs, f.Formula.named("weights"), x.dtype) if self.gives_weights else None,
        }
        return tuple(map(results.get, case.convention.results)) or output  # type: ignore[arg-type]

    def _concrete(self, value: Any, x: Traced) -> object:
        """Apart from its input `x`, a part is given the caller's own arguments, unchanged."""
        if value is x or value is None or isinstance(value, bool):
            return x.runs[0] if value is x else value
        for name, symbol in self.symbols.items():
            members = list(symbol) if isinstance(symbol, Pair) else [symbol]
            if value is symbol or (isinstance(value, list | tuple) and list(value) == members):
                return self.given[0][name]
            if isinstance(value, Traced) and value in members:
                return value.runs[0]
        raise NotPlain("it changes an argument before handing it on")

    def update_cache(self, cache: Cache, *args: Any, **kwargs: Any) -> Updated:
        if kwargs or len(args) not in (3, 4) or args[-1] is None:
            raise NotPlain("it calls the cache's update in another way than (k, v, layer_idx[, a dict])")
        k, v, layer_idx, cache_kwargs = (*args, None)[:4]
        if cache.updates or not (isinstance(layer_idx, LayerIndex) and layer_idx.owner is self.layer):
            raise NotPlain("it updates another entry of the cache than its own")
        if any(getattr(x, "dtype", None) != self.dtype for x in (k, v)):
            raise NotPlain("it caches keys or values in another dtype than its input")
        require_stock_cache(self.guards)
        cache.updates += 1
        self.note_step("update", [k, v, cache_kwargs], [])
        handed_on = [*self.tables, self.symbols.get("cache_position")]
        if any(all(x is not y for y in handed_on) for x in self.entries(cache_kwargs or {}).values()):
            raise NotPlain("it gives the cache values of its own")
        return Updated(_after_past(k), _after_past(v))

    def _rotary(self, rotary: nn.Layer, *args: Any, **kwargs: Any) -> Pair:
        """A form calls it too, with the same positions or length."""
        require_rotary(rotary, self.guards)
        x, *rest = *args, *kwargs.values()
        ids = self.symbols["position_ids"]
        keys = Length.of(QUERIES if self.symbols["past_key_value"] is None else KEYS)
        is_length = len(rest) == 1 and isinstance(rest[0], Length) and rest[0].multiples == keys.multiples
        if not (isinstance(x, Traced) and x.dtype == self.dtype and (is_length or rest == [ids])):
            raise NotPlain(f"it calls {ROTARY} with other arguments than its positions or its length")
        names = [x.name for x in forwards_parameters(rotary)]
        if [*names[: len(args)], *kwargs] != [*names[:1], *(["seq_len"] if is_length else names[1:2])]:
            raise NotPlain(f"it gives {ROTARY} its positions or its length under another name")
        given = rest[0] if is_length else self._positions(ids)
        copy = unhooked_copy(rotary)
        first, second = run(lambda *y: type(copy).forward(copy, *y), x, given)
        if not (is_pair(first) and is_pair(second)):
            raise NotPlain(f"its {ROTARY} does not return a pair (cos, sin)")
        if is_length:
            first, second = zip(*map(_with_symbolic_rows, first, second), strict=True)
        self.tables = list(self._pair(ROTARY, f.TABLE, first, second))
        return Pair(self.tables)

    def _positions(self, ids: Argument) -> Traced:
        self.are_identical(ids, None)
        if ids.value is not Tensor:
            raise Raised(TypeError)
        return Traced((self.given[0][ids.name], self.given[1][ids.name]), None, paddle.int64)

    def gather(self, table: Traced, ids: Argument) -> Traced:
        if not isinstance(table, Traced) or table.formula != f.TABLE or ids.name != "position_ids":
            raise NotPlain(f"it indexes by {ids.name}")
        if not self.tables or any(
            len(x) != math.prod(whole.shape[:-1])
            for x, whole in zip(table.runs, self.tables[0].runs, strict=True)
        ):
            raise NotPlain("it changes the rows of its tables before indexing them")
        rows = traced([*self._positions(ids).shape, *table.shape[1:]], f.TABLE, table.dtype)
        self.note_step("gather", table, rows)
        return rows


def _with_symbolic_rows(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """A table of a fixed size has a row for each position too, so code must not slice or count them."""
    if first.shape != second.shape:
        return first, second
    *outer, width = first.shape
    first, second = (
        paddle.zeros([*(rows if x > 1 else 1 for x in outer), width], "float32") for rows in ROWS
    )
    return first, second


def _after_past(x: object) -> Traced:
    """What a cache gives back for new keys or values."""
    if not (isinstance(x, Traced) and x.formula and x.lengths[-1:] == [QUERIES]):
        raise NotPlain("it caches something else than its keys and values")
    return traced([*x.shape[:2], KEYS, x.shape[3]], x.formula | f.PAST, x.dtype)
