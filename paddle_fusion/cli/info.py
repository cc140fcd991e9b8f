"""Prints versions, devices, the thread count, and the backend that runs each operator."""

from __future__ import annotations

import os
import platform
import re
from argparse import Namespace
from collections.abc import Callable
from importlib.metadata import distributions
from typing import Any

import numpy as np
import paddle

import paddle_fusion as pf
from paddle_fusion.cli.text import table
from paddle_fusion.core.device import present_devices
from paddle_fusion.native import custom_ops, loader, system
from paddle_fusion.testing.cases import CASES, DTYPES, Case
from paddle_fusion.testing.verify import inputs_of, prepare

_PADDLE_BUILD = re.compile(r"paddle(paddle[-_]|[-_](custom|intel|iluvatar|metax|sdaa))", re.IGNORECASE)


def _accelerator() -> dict[str, Any]:
    """The current card, the toolkits that Paddle was built with, and the installed plugins."""
    facts: dict[str, Any] = {}
    if paddle.get_device().startswith("gpu"):
        card = paddle.device.cuda.get_device_properties()
        facts |= {"card": card.name, "capability": f"{card.major}.{card.minor}"}
        facts |= {"cuda": paddle.version.cuda(), "cudnn": paddle.version.cudnn()}
    if paddle.get_device().startswith("xpu"):
        facts |= {"card": str(paddle.base.core.get_xpu_device_version(0)), "xre": paddle.version.xpu_xre()}
    builds = (x for x in distributions() if _PADDLE_BUILD.match(x.name or ""))
    return facts | {x.name: x.version for x in builds}


def environment() -> dict[str, Any]:
    """What a bug report needs to say about the machine."""
    return {
        "versions": {
            "paddle_fusion": pf.__version__,
            "paddle": paddle.__version__,
            "paddle_commit": paddle.version.commit[:9],
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "platform": platform.platform(),
        "device": pf.get_env_device(),
        "devices": present_devices(),
        "accelerator": _accelerator(),
        "native_failure": loader.failure(),
        "custom_ops_failure": custom_ops.failure(),
        "cpu_features": loader.cpu_features(),
        "isa": loader.isa(),
        "supported_isas": loader.supported_isas(),
        "matrix_units": loader.matrix_units(),
        "threads": pf.get_num_threads(),
        "usable_cpus": system.usable_cpus(),
        "cores": os.cpu_count() or 1,
        "variables": {
            name: value
            for name, value in sorted(os.environ.items())
            if value and (name.startswith("PADDLE_FUSION_") or name == "CUSTOM_DEVICE_ROOT")
        },
    }


def render_environment(facts: dict[str, Any]) -> str:
    threads = f"{facts['threads']}, on {facts['usable_cpus']} usable of {facts['cores']} CPUs"
    present = ", ".join(f"{count} x {name}" for name, count in facts["devices"].items())
    kernels = f"{facts['isa']} (supported: {', '.join(facts['supported_isas'])})"
    units = ", ".join(
        f"{dtype}: {unit or 'none, so float32'}" for dtype, unit in facts["matrix_units"].items()
    )
    return table(
        [
            ("versions", ", ".join(f"{name} {version}" for name, version in facts["versions"].items())),
            ("platform", facts["platform"]),
            ("device", f"{facts['device']} (present: {present})"),
            *facts["accelerator"].items(),
            ("cpu kernels", f"missing: {facts['native_failure']}" if facts["native_failure"] else kernels),
            ("matrix units", units),
            ("cpu features", " ".join(facts["cpu_features"]) or "none that the kernels use"),
            ("custom ops", facts["custom_ops_failure"] or "registered"),
            ("threads", threads),
            *(("variable", f"{name}={value}") for name, value in facts["variables"].items()),
        ]
    )


def served_by(operator: str, run: Callable[[], object]) -> dict[str, Any]:
    """Runs it once, and names its backends. `composed_of` is empty if one kernel served it all."""
    with pf.record_backends() as served:
        run()
    return {
        "backend": "+".join(sorted({backend for _, backend in served})),
        "composed_of": {name: backend for name, backend in served if name != operator},
    }


def _choice(case: Case, dtype: str) -> dict[str, Any]:
    try:
        run = prepare(case, inputs_of(case, dtype)).run
        first = pf.explain(run)
        if first.operator != case.operator:  # only running it shows the other parts
            return {**served_by(case.operator, run), "rejected": first.rejected}
    except Exception as error:  # a forced backend's refusal, or a device that lacks the dtype
        backend = os.environ.get("PADDLE_FUSION_BACKEND") or "served"
        return {"backend": None, "composed_of": {}, "rejected": {backend: " ".join(str(error).split())}}
    return {"backend": first.backend, "composed_of": {}, "rejected": first.rejected}


def report(options: Namespace) -> dict[str, Any]:
    typical = [case for case in CASES if case.label == "model"]
    operators = {case.operator: {dtype: _choice(case, dtype) for dtype in DTYPES} for case in typical}
    return {**environment(), "operators": operators}


def render(facts: dict[str, Any]) -> str:
    rows: list[tuple[str, ...]] = [("operator", *DTYPES)]
    passed_over: dict[str, dict[str, None]] = {}
    compositions = []
    for operator, choices in facts["operators"].items():
        rows.append((operator, *(choice["backend"] or "none" for choice in choices.values())))
        if parts := dict.fromkeys(part for choice in choices.values() for part in choice["composed_of"]):
            compositions.append(f"{operator} is composed of {', '.join(parts)}")
        for choice in choices.values():
            for backend, reason in choice["rejected"].items():
                passed_over.setdefault(f"not {backend}: {reason}", {})[operator] = None
    reasons = "\n".join(f"{reason} ({', '.join(names)})" for reason, names in passed_over.items())
    return "\n\n".join(
        filter(None, [render_environment(facts), table(rows), "\n".join(compositions), reasons])
    )
