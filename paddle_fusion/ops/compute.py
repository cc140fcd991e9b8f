"""The `compute_dtype` option: the dtype to which a matmul may round its operands. None is float32."""

from __future__ import annotations

from enum import IntEnum

from paddle_fusion.core import checks
from paddle_fusion.native import loader


class Compute(IntEnum):
    """Compute in custom_ops/api/array.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2


COMPUTE = {None: Compute.FLOAT32, "bfloat16": Compute.BFLOAT16, "int8": Compute.INT8}


def compute_dtype_named(compute_dtype: object) -> str | None:
    """The clean spelling of a `compute_dtype` argument: a name in any case, a Paddle dtype, or None."""
    if compute_dtype is None or (name := checks.dtype_spelt(compute_dtype)) == "float32":
        return None
    checks.choice("compute_dtype", name, tuple(COMPUTE))
    return name


def arithmetic_for(compute_dtype: str, device: str) -> tuple[str, str]:
    """What serves linears and what serves attention, in words. custom_ops/cpu/ops/ makes the same choice."""
    if device != "cpu":
        return ("the device's usual arithmetic",) * 2
    units = loader.matrix_units()
    own, bfloat16 = units[compute_dtype], units["bfloat16"]
    linears = (
        f"{compute_dtype} on {own}" if own else "float32, since this CPU has no faster instructions for it"
    )
    if bfloat16:
        return linears, f"bfloat16 on {bfloat16}"
    scores = "int16" if own == "avx2" else "int8"
    return linears, f"{scores} on {own} for the scores, and else float32" if own else "float32"
