"""Which of a vendor's kernels a call reaches, where upstream's source or tests leave only one good choice."""

import os

import pytest

from paddle_fusion.testing.inputs import padding
from paddle_fusion.testing.operators.attention import attention, packed
from paddle_fusion.testing.verify import verify

UNPADDED = ["flash_attn_unpadded"]


def calls_of(case, dtype, vendor_calls):
    """The fused ops that the case calls, and the set of those that it and its trial call."""
    assert verify(case, dtype).ok
    with_trial = set(vendor_calls)
    vendor_calls.clear()
    assert verify(case, dtype).ok
    return vendor_calls, with_trial


@pytest.mark.parametrize(
    ("case", "dtype", "expected"),
    [
        (attention("prefill", 2, 7, 7, (4, 2), 8, causal=True), "float16", UNPADDED),
        (attention("chunk", 2, 5, 7, (4, 2), 8, causal=True), "bfloat16", UNPADDED),
        (attention("decode", 2, 1, 7, (4, 2), 8, causal=True), "float16", UNPADDED),
        (packed("equal-lengths", 8, 8, (4, 2), 8, [0, 4, 8], [0, 4, 8]), "float16", UNPADDED),
        (packed("a-gap", 8, 8, (4, 2), 8, [0, 3, 3, 8], [0, 3, 4, 8]), "float16", UNPADDED * 2),
        (attention("padded", 2, 7, 7, (4, 2), 8, mask=padding(7, 5, 3)), "float16", []),
        (attention("float32", 2, 7, 7, (4, 2), 8), "float32", []),
    ],
    ids=lambda value: getattr(value, "label", ""),
)
def test_iluvatars_dense_attention_is_never_called(simulated, vendor_calls, case, dtype, expected):
    """It creates a cuDNN handle on every call and never destroys it."""
    if simulated != "iluvatar_gpu":
        pytest.skip("only for iluvatar_gpu")
    calls, with_trial = calls_of(case, dtype, vendor_calls)
    assert calls == expected
    assert "flash_attn" not in with_trial


def test_causal_sequences_of_unequal_lengths_are_one_call_on_an_npu(simulated, vendor_calls):
    if simulated != "npu":
        pytest.skip("only for npu")
    case = packed("prefill", 9, 9, (4, 2), 8, [0, 2, 6, 9], [0, 2, 6, 9], causal=True)
    calls, _ = calls_of(case, "float16", vendor_calls)
    assert len(calls) == (3 if os.environ.get("SIMULATED_NPU_ATTENTION") == "A" else 1)
