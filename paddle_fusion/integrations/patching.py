"""`patch`, `unpatch` and `load`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import CodeType, FunctionType
from typing import TypeVar

from paddle import nn

from paddle_fusion.core.device import get_env_device
from paddle_fusion.core.origins import is_frameworks, package_of
from paddle_fusion.core.stock_layers import LayerDict, LayerList, Linear, Sequential
from paddle_fusion.core.tensors import is_auto_parallel
from paddle_fusion.integrations.discovery import Placed, contents, is_from_library, is_holder, rule_for, walk
from paddle_fusion.integrations.forms.experts import ROUTERS, is_mixture
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.forms.linears import AnyLinear, has_lora
from paddle_fusion.integrations.forms.mlp import FusedMLP
from paddle_fusion.integrations.plan import Plan, Rule, undo
from paddle_fusion.integrations.recognition import recognise_part
from paddle_fusion.integrations.report import Report
from paddle_fusion.integrations.verify.isolation import LOCK, isolated
from paddle_fusion.integrations.verify.source import LIBRARIES
from paddle_fusion.integrations.verify.twin import is_projection
from paddle_fusion.nn.packed import dtypes_named, weights_in
from paddle_fusion.ops.compute import arithmetic_for
from paddle_fusion.ops.linear import GATED

T = TypeVar("T")

_CONTAINERS = (LayerList, LayerDict, Sequential)


def patch(
    model: object,
    weight_dtype: str | None = None,
    compute_dtype: str | None = None,
    *,
    rules: Mapping[type, Rule] | None = None,
    verbose: bool = True,
) -> Report:
    """Moves this one model to the fused operators, in place, and prints its report if `verbose`.

    `model` is a layer, or a PaddleX or PaddleOCR predictor or pipeline. `weight_dtype` ("bfloat16",
    "float16" or the lossy "int8") narrows and freezes the linear layers' weights; None keeps them.
    `compute_dtype` ("bfloat16" or "int8") also lets the linears and attention run on a CPU's matrix unit.
    A forward is replaced only if all of its code is accounted for. `rules` maps layer classes that are
    not recognised to rules from `paddle_fusion.integrations`. An error leaves the model as it was.
    """
    with LOCK:
        report = _patch(model, weight_dtype, compute_dtype, _checked(rules))
    if verbose:
        print(report)
    return report


def unpatch(model: object) -> None:
    """Undoes `patch`, wholly or not at all. Weights that were narrowed keep their rounded values."""
    with LOCK:
        undo(_owners(contents(model)))


def load(
    create: Callable[..., T],
    /,
    *args: object,
    weight_dtype: str | None = None,
    compute_dtype: str | None = None,
    verbose: bool = True,
    **kwargs: object,
) -> T:
    """Returns `create(*args, **kwargs)`, a PaddleX or PaddleOCR pipeline or predictor, patched.

    PaddleOCR-VL's checkpoint goes straight into packed weights, one tensor at a time, which takes far less
    time and memory than loading it and then calling `patch`.
    """
    if not callable(create) or isinstance(create, nn.Layer) or is_holder(create):
        raise TypeError(
            f"create is of type {type(create).__name__}; expected a class or a function, such as "
            "paddleocr.PaddleOCRVL or paddlex.create_pipeline (`patch` takes what is loaded already)"
        )
    dtypes = dtypes_named(weight_dtype, compute_dtype)
    loading = import_module(f"{__package__}.paddlex.loading") if find_spec("paddlex") else None
    with loading.packed_on_loading(*dtypes) if loading else nullcontext():
        loaded = create(*args, **kwargs)
    patch(loaded, *dtypes, verbose=verbose)
    return loaded


def _patch(
    model: object, weight_dtype: str | None, compute_dtype: str | None, rules: Mapping[type, Rule]
) -> Report:
    found = contents(model)
    plan = Plan(*dtypes_named(weight_dtype, compute_dtype), _owners(found))
    report = Report(type(model).__name__)
    seen: set[nn.Layer] = set()
    with isolated():
        for path, x in found.items():
            if isinstance(x, nn.Layer):
                _plan_model(list(walk(path, x, None, seen)), rules, plan, report)
            elif rule := rule_for(x, rules):
                _plan(path, x, rule, plan, report)
    if report and plan.compute_dtype:
        linears, attention = arithmetic_for(plan.compute_dtype, get_env_device())
        plan.notes.append(
            f"compute_dtype is {plan.compute_dtype}: linears use {linears}; attention uses {attention}."
        )
    for error in dict.fromkeys(plan.verifier.errors):
        warnings.warn(
            f"{error}. Please report this; the layer runs its original forward.", RuntimeWarning, stacklevel=3
        )
    plan.carry_out()
    report.notes = list(dict.fromkeys(plan.notes))
    return report


def _owners(found: dict[str, object]) -> list[object]:
    return [
        y for x in found.values() for y in (nn.Layer.sublayers(x, True) if isinstance(x, nn.Layer) else [x])
    ]


def _checked(rules: object) -> Mapping[type, Rule]:
    rules = {} if rules is None else rules
    if not isinstance(rules, Mapping) or not all(
        isinstance(cls, type) and hasattr(rule, "plan") and not isinstance(rule, type)
        for cls, rule in rules.items()
    ):
        raise TypeError(f"rules is {rules!r}; expected a mapping from layer classes to rules")
    return rules


def _plan_model(layers: list[Placed], given: Mapping[type, Rule], plan: Plan, report: Report) -> None:
    if any(is_auto_parallel(*layer._parameters.values()) for _, layer, _ in layers):
        # Its other layers would get DistTensors as gradients.
        report.left[layers[0][0]] = f"{type(layers[0][1]).__name__} has auto-parallel weights"
        return
    layers = _without_inspected(layers, report)
    rules = {layer: rule_for(layer, given) for _, layer, _ in layers}
    if layers and not any(rules.values()):
        path, model, _ = layers[0]
        report.left[path] = f"{type(model).__name__} holds no layer that is recognised"
        return
    understood = set()  # layers whose Linears, norms and activations are ours to move
    for path, layer, parent in layers:
        name, inside = path.rpartition(".")[2], parent in understood
        passes_on = inside and (isinstance(layer, _CONTAINERS) or is_projection(layer))
        if rules[layer] or passes_on or is_from_library(layer):
            understood.add(layer)
        if not rules[layer] and inside:
            rules[layer] = recognise_part(layer)
        # Rounding a router's weights would send tokens to other experts.
        if isinstance(layer, Linear) and (inside or name == "lm_head") and type(layer) not in given:
            rules[layer] = (
                None if name in ROUTERS and (is_mixture(parent) or not rules.get(parent)) else AnyLinear()
            )

    # A layer's form is made of its parts' forms, but how a Linear is packed depends on its parent's form.
    linears = {x for x, rule in rules.items() if isinstance(rule, AnyLinear) and not has_lora(x)}
    for path, layer, parent in reversed(layers):
        if (rule := rules[layer]) and layer not in linears:
            rule = AnyLinear(is_read=_names_weights(parent)) if isinstance(rule, AnyLinear) else rule
            _plan(path, layer, rule, plan, report)
    for path, layer, parent in layers:
        kind = type(layer).__name__
        if layer in linears:
            form = plan.form_of(parent)
            gated = (
                isinstance(form, FusedMLP)
                and form.activation in GATED
                and form.first == (path.rpartition(".")[2],)
            )
            _plan(path, layer, AnyLinear(gated, form is None and _names_weights(parent)), plan, report)
        elif not rules[layer] and weights_in(layer) and not isinstance(layer, _CONTAINERS):
            if layer not in understood and not type(layer).__module__.startswith("paddle.nn."):
                report.left[path] = f"{kind} is not recognised"
            elif not layer._sub_layers or layer not in understood:
                why = (
                    "has no fused implementation"
                    if parent in understood
                    else "is in a layer that is not recognised"
                )
                report.left[path] = f"{kind} {why}"
    for entries in (report.replaced, report.left):
        entries.update({path: entries.pop(path) for path, _, _ in layers if path in entries})


def _without_inspected(layers: list[Placed], report: Report) -> list[Placed]:
    inspected: set[nn.Layer] = set()
    for path, layer, _ in layers:
        if _inspects_forwards(layer):
            report.left[path] = f"{type(layer).__name__} inspects a layer's `forward`, which patching changes"
            inspected.update(nn.Layer.sublayers(layer, include_self=True))
    return [x for x in layers if x[1] not in inspected]


def _names_weights(layer: nn.Layer | None) -> bool:
    """Whether a user's class may read a sublayer's `weight` as a tensor, which a packed one is not."""
    return any("weight" in code.co_names for code in _users_code(layer))


def _inspects_forwards(layer: nn.Layer) -> bool:
    """Whether a user's class may notice that a patched `forward` is an attribute, and no bound method."""
    return any(
        ("forward" in code.co_consts and {"vars", "__dict__"} & set(code.co_names))
        or ("forward" in code.co_names and {"__self__", "__func__"} & set(code.co_names))
        for code in _users_code(layer)
    )


def _users_code(layer: nn.Layer | None) -> list[CodeType]:
    """The methods that a user wrote and that may still run."""
    classes = [
        cls for cls in type(layer).__mro__ if package_of(cls) not in LIBRARIES and not is_frameworks(cls)
    ]
    methods = [x for cls in classes for name, x in vars(cls).items() if name != "__init__"]
    return [x.__code__ for x in methods if isinstance(x, FunctionType)]


def _plan(path: str, x: object, rule: Rule, plan: Plan, report: Report) -> None:
    try:
        if outcome := rule.plan(x, plan):
            report.replaced[path] = outcome
    except Declined as reason:
        report.left[path] = f"{type(x).__name__}: {reason}"
    except ValueError as error:
        raise ValueError(f"{path or 'model'} cannot be patched: {error}") from error
