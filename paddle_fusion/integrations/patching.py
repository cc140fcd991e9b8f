"""`patch` and `unpatch`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddle import nn

from paddle_fusion.core.device import get_env_device
from paddle_fusion.core.threads import get_num_threads
from paddle_fusion.integrations.discovery import Rulebook, contents, walk
from paddle_fusion.integrations.layers import rule_for_basic
from paddle_fusion.integrations.plan import Declined, Plan, Rule, undo
from paddle_fusion.integrations.report import Report
from paddle_fusion.native import loader
from paddle_fusion.nn.model_linears import tied_weights
from paddle_fusion.nn.packed import dtypes_named
from paddle_fusion.ops.compute import arithmetic_for

_CONTAINERS = (nn.LayerList, nn.LayerDict, nn.Sequential)


def patch(
    model: Any,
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
    `rules` maps further layer classes to rules from `paddle_fusion.integrations`. An error leaves the
    model as it was.
    """
    found = contents(model)
    tied = set().union(*(tied_weights(x) for x in found.values() if isinstance(x, nn.Layer)))
    plan = Plan(*dtypes_named(weight_dtype, compute_dtype), tied)
    rulebook, report = Rulebook(_checked(rules)), Report(type(model).__name__)
    seen: set[int] = set()
    for path, x in found.items():
        if isinstance(x, nn.Layer):
            _plan_model(list(walk(path, x, None, seen)), rulebook, plan, report)
        elif rule := rulebook.rule_for(x):
            _plan(path, x, rule, plan, report)
    if report and get_env_device() == "cpu" and get_num_threads() == 1:
        plan.notes.append("One thread does the work; paddle_fusion.set_num_threads(n) uses more cores.")
    if report and plan.compute_dtype:
        linears, attention = arithmetic_for(plan.compute_dtype, get_env_device())
        plan.notes.append(
            f"compute_dtype is {plan.compute_dtype}: linears use {linears}; attention uses {attention}."
        )
    plan.carry_out()
    loader.release_free_memory()
    report.notes = list(dict.fromkeys(plan.notes))
    if verbose:
        print(report)
    return report


def unpatch(model: Any) -> None:
    """Undoes `patch`. Weights that were narrowed come back in their first dtype, with rounded values."""
    for x in contents(model).values():
        for owner in x.sublayers(include_self=True) if isinstance(x, nn.Layer) else [x]:
            undo(owner)


def _checked(rules: Any) -> Mapping[type, Rule]:
    rules = {} if rules is None else rules
    if not isinstance(rules, Mapping) or not all(
        isinstance(cls, type) and hasattr(rule, "plan") and not isinstance(rule, type)
        for cls, rule in rules.items()
    ):
        raise TypeError(f"rules is {rules!r}; expected a mapping from layer classes to rules")
    return rules


def _plan_model(
    layers: list[tuple[str, nn.Layer, Any]], rulebook: Rulebook, plan: Plan, report: Report
) -> None:
    rules = [rulebook.rule_for(layer) for _, layer, _ in layers]
    if layers and not any(rules):
        path, model, _ = layers[0]
        report.left[path] = f"{type(model).__name__} holds no layer that is recognised"
        return
    understood: set[int] = set()  # layers whose plain Linears, norms and activations are ours to move
    for (path, layer, parent), rule in zip(layers, rules, strict=True):
        contained = id(parent) in understood
        if rule or rulebook.knows_module_of(layer) or (contained and isinstance(layer, _CONTAINERS)):
            understood.add(id(layer))
        if id(layer) in plan.absorbed:
            continue
        rule = rule or plan.claimed.get(id(layer)) or (rule_for_basic(layer) if contained else None)
        if rule:
            _plan(path, layer, rule, plan, report)
        elif layer.parameters() and not isinstance(layer, _CONTAINERS):
            name = type(layer).__name__
            if id(layer) not in understood and not type(layer).__module__.startswith("paddle.nn."):
                report.left[path] = f"{name} is not recognised"
            elif not layer._sub_layers or id(layer) not in understood:
                why = "has no fused form" if contained else "is in a layer that is not recognised"
                report.left[path] = f"{name} {why}"


def _plan(path: str, x: Any, rule: Rule, plan: Plan, report: Report) -> None:
    try:
        if outcome := rule.plan(x, plan):
            report.replaced[path] = outcome
    except Declined as reason:
        report.left[path] = f"{type(x).__name__}: {reason}"
    except ValueError as error:
        raise ValueError(f"{path or 'model'} cannot be patched: {error}") from error
