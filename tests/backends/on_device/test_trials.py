"""A vendor's kernel that is wrong in one way is found before it serves, and the next backend answers."""

import warnings

import paddle
import pytest

from paddle_fusion.backends.vendor import trial
from paddle_fusion.testing.verify import verify
from tests.ops.helpers import BY_NAME


@pytest.fixture(autouse=True)
def only_gpu(simulated, request):
    if simulated != "gpu":
        pytest.skip("only for the simulated GPU")
    request.getfixturevalue("afresh")


def drops_the_mask(real, q, k, v, seed, mask, *rest):
    return real(q, k, v, seed, None, *rest)


def tiles_grouped_heads(real, q, k, v, *rest):
    times = [1, 1, q.shape[2] // k.shape[2], 1]
    return real(q, *(x.astype("float32").tile(times).astype(x.dtype) for x in (k, v)), *rest)


def reads_as_many_keys_as_queries(real, q, k, v, seed, mask, *rest):
    keys = k.shape[1] if mask is not None else q.shape[1]
    return real(q, k[:, :keys], v[:, :keys], seed, mask, *rest)


def splits_keys_as_it_splits_queries(real, q, k, v, cu_q, cu_k, seed, mask, longest_q, longest_k, *rest):
    return real(q, k[: len(q)], v[: len(q)], cu_q, cu_q, seed, mask, longest_q, longest_q, *rest)


def swaps_the_styles(real, q, k, v, sin, cos, ids, neox, *rest):
    return real(q, k, v, sin, cos, ids, not neox, *rest)


def ignores_epsilon(real, x, bias, residual, weight, shift, eps, *rest):
    return real(x, bias, residual, weight, shift, 0.0, *rest)


def swaps_the_halves(real, x, y):
    return real(*(paddle.chunk(x.astype("float32"), 2, -1) if y is None else (x, y))[::-1]).astype(x.dtype)


NORM = "fused_rms_norm_quant" if hasattr(paddle._C_ops, "fused_rms_norm_quant") else "rms_norm"


@pytest.mark.parametrize(
    ("op", "fault", "operator", "covers", "next_backend"),
    [
        ("flash_attn", drops_the_mask, "attention", "fewer queries than keys", "memory_efficient"),
        ("flash_attn", tiles_grouped_heads, "attention", "grouped heads", "memory_efficient"),
        ("flash_attn", reads_as_many_keys_as_queries, "attention", "one query", "memory_efficient"),
        (
            "flash_attn_unpadded",
            splits_keys_as_it_splits_queries,
            "attention_varlen",
            "more keys",
            "memory_efficient",
        ),
        ("fused_rotary_position_embedding", swaps_the_styles, "rope", "half-split", "paddle"),
        (NORM, ignores_epsilon, "rms_norm", "three rows", "paddle"),
        ("swiglu", swaps_the_halves, "swiglu", "three rows", "paddle"),
    ],
)
def test_a_wrong_kernel_is_passed_over_with_one_warning(
    monkeypatch, op, fault, operator, covers, next_backend
):
    real = getattr(paddle._C_ops, op)
    monkeypatch.setattr(paddle._C_ops, op, lambda *arguments: fault(real, *arguments))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in ("float16", "bfloat16", "float16"):
            verdict = verify(BY_NAME[f"{operator}-model"], dtype)
            assert (verdict.faults, verdict.backends) == ((), (next_backend,))
    (warning,) = [x for x in caught if x.category is RuntimeWarning]
    (failure,) = trial.FAILURES.values()
    assert covers in failure
    assert failure in str(warning.message)


def test_a_trial_is_made_once_for_each_dtype_and_head_size(vendor_calls):
    verify(BY_NAME["attention-model"], "float16")
    assert len(vendor_calls) > 5
    vendor_calls.clear()
    verify(BY_NAME["attention-model-grouped"], "float16")
    assert vendor_calls == ["flash_attn"]
