"""Runs the CUDA kernels through their C interface, without Paddle: on a GPU, or built for host threads."""

from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "custom_ops"


def _by_path(name: str) -> Any:
    """Importing it through the package would import Paddle."""
    spec: Any = spec_from_file_location(f"{__name__}.{Path(name).stem}", ROOT / "paddle_fusion" / name)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


cases = _by_path("testing/cases.py")
reference = _by_path("testing/reference.py")
toolchain = _by_path("native/toolchain.py")
