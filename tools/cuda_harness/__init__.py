"""Runs the CUDA kernels through their C interface, without Paddle: on a GPU, or compiled for the CPU."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "custom_ops"


def _testing(name: str) -> Any:
    """A module of `paddle_fusion/testing`, which under another package's name needs only NumPy."""
    package = f"{__name__}.testing"
    if package not in sys.modules:
        found: Any = spec_from_file_location(package, ROOT / "paddle_fusion" / "testing" / "__init__.py")
        sys.modules[package] = module_from_spec(found)
    return import_module(f"{package}.{name}")


cases = _testing("cases")
inputs = _testing("inputs")
paged = _testing("operators.paged")
reference = _testing("reference")
spec = _testing("spec")
