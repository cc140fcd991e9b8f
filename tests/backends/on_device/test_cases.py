"""The shared case list against the float64 reference, and which backend served each case."""

import os

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.backends.vendor import attention as vendor_attention
from paddle_fusion.core.dispatch import forget_decisions
from paddle_fusion.testing import cases, spec
from paddle_fusion.testing.inputs import fixed, ids, keep, normal, padding, tables
from paddle_fusion.testing.operators.attention import attention, packed
from paddle_fusion.testing.reference import expect
from paddle_fusion.testing.verify import verify
from tests.backends.on_device.contract import ATTENTION, CUDA_KERNELS, VENDOR, dtypes_of, serving_backends

ADAPTED = ("rms_norm", "add_rms_norm", "swiglu", "rope", "rope_qkv", "attention", "attention_varlen")
# They give the adapters views of a cache. `append_attention` is one and then the other.
CACHED = ("rope_append", "cached_attention")
BY_NAME = {case.name: case for case in cases.CASES}

# What only the adapters tell apart.
FIRST_TILE = np.arange(80) < 70
EXTRA = [
    attention("one-mask-row", 2, 7, 7, (2, 2), 8, mask=padding(7, 5, 3)),
    attention("first-tile-hidden", 2, 3, 80, (2, 2), 8, mask=padding(80, -80, -9)),
    attention("first-tile-lowest", 1, 3, 80, (2, 2), 8, mask=fixed(FIRST_TILE * -3e38, "float32")),
    attention("all-far-below", 1, 3, 80, (2, 2), 8, mask=fixed(FIRST_TILE * -4096.0 - 32768, None)),
    spec.case("rms_norm", "frozen-weight", x=normal(3, 16), weight=normal(16, trainable=False)),
    spec.case("rms_norm", "frozen-x", x=normal(3, 16, trainable=False), weight=normal(16)),
    spec.case("rms_norm", "past-shared-memory", x=normal(2, 2**14 + 8)),
    packed("equal-lengths", 12, 18, (4, 2), 8, [0, 4, 8, 12], [0, 6, 12, 18], causal=True),
    packed("lone-queries", 3, 12, (2, 1), 8, [0, 1, 2, 3], [0, 5, 7, 12], causal=True),
    packed("cross", 9, 12, (2, 1), 8, [0, 2, 9], [0, 7, 12]),
    packed("more-or-fewer-queries", 9, 9, (2, 1), 8, [0, 2, 9], [0, 7, 9], causal=True),
    packed("gaps", 9, 9, (2, 2), 8, [0, 3, 3, 5, 8], [0, 0, 2, 6, 8]),
    attention("few-more-keys", 2, 5, 7, (4, 2), 8, causal=True),
    attention("few-more-queries", 2, 7, 5, (4, 2), 8, causal=True),
    attention("left-padded", 2, 7, 7, (2, 2), 8, causal=True, mask=padding(7, -7, -3)),
    spec.case(
        "rope",
        "lopsided-tables",
        q=normal(2, 3, 3, 80),
        k=normal(2, 3, 2, 80),
        **tables(2, 9, 64),
        position_ids=ids(2, 3, below=9),
    ),
]


def assert_served_rightly(device, case, dtype):
    expected = expect(case, dtype, gradients=True)
    for gradients in (False, True):
        verdict = verify(case, dtype, gradients=gradients, expected=expected)
        assert verdict.ok, (dtype, gradients, verdict)
        served, wanted = set(verdict.backends), set(serving_backends(device, case, dtype, gradients))
        if any(x.size == 0 for x in case.arrays().values()):  # Paddle's fallback leaves them on the host
            assert served <= wanted | {"cpu"}, (dtype, gradients)
        else:
            samples_on_the_host = {"cpu"} if case.operator == "decoder_step" else set()
            assert served - samples_on_the_host == wanted, (dtype, gradients)


def marks_of(case):
    """An adapter meets all of its operators' cases on every device. See LEFT_OUT in ../test_simulated.py."""
    is_typical = case.label.startswith("model")
    if case.operator in ADAPTED:
        return () if is_typical else pytest.mark.slow
    return pytest.mark.slow if is_typical or case.operator in CACHED else pytest.mark.platforms


@pytest.mark.parametrize(
    "case", [pytest.param(x, id=x.name, marks=marks_of(x)) for x in [*cases.CASES, *EXTRA]]
)
def test_case(simulated, case):
    for dtype in dtypes_of(simulated):
        assert_served_rightly(simulated, case, dtype)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", ["rms_norm", "swiglu", "rope", "attention"])
def test_mixed_precision_changes_nothing(simulated, name, level):
    with paddle.amp.auto_cast(level=level, dtype="float16"):
        verdict = verify(BY_NAME[f"{name}-model"], "float32")
    assert verdict.ok, verdict


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (3, 2)}, {"causal": True, "window": (4, None)}]
)
@pytest.mark.parametrize(("queries", "keys"), [(23, 30), (30, 11)])
def test_attention_builds_its_mask_in_blocks(simulated, monkeypatch, queries, keys, options):
    if simulated not in VENDOR or not ATTENTION[simulated][0].masks:
        pytest.skip("no kernel that takes a mask")
    case = attention("blocks", 2, queries, keys, (2, 1), 8, mask=keep(2, 1, 1, keys), **options)
    sizes, attend_block = [], vendor_attention._attend_block

    def measured(kernel, q, k, *rest):
        sizes.append(q.shape[0] * q.shape[1] * k.shape[1])
        return attend_block(kernel, q, k, *rest)

    verify(case, "float16")  # the trial's masks are not measured
    monkeypatch.setattr(vendor_attention, "MASK_ENTRIES", 256)
    monkeypatch.setattr(vendor_attention, "_attend_block", measured)
    forget_decisions()
    inference, training = (verify(case, "float16", gradients=gradients) for gradients in (False, True))
    forget_decisions()
    assert inference.ok and training.ok, (inference, training)
    assert inference.backends == (ATTENTION[simulated][0].backend,)
    assert max(sizes) <= 256
    assert training.backends == ("paddle",)  # backward would keep every block's mask


def test_packed_attention_is_one_call_where_the_device_has_a_kernel(simulated, vendor_calls):
    npu_calls = ["flash_attention_npu"] * (2 if os.environ.get("SIMULATED_NPU_ATTENTION") == "A" else 1)
    unpadded = ("gpu", "rocm", "xpu", "metax_gpu", "iluvatar_gpu")
    expected = {"npu": npu_calls} | {name: ["flash_attn_unpadded"] for name in unpadded}
    if simulated not in expected:
        pytest.skip("no packed kernel")
    for _ in range(2):  # the first call may make a trial
        vendor_calls.clear()
        assert verify(BY_NAME["attention_varlen-model"], "float16").ok
    assert vendor_calls == expected[simulated]


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["rope", "attention", "attention_varlen"])
def test_a_batch_too_large_for_one_launch(simulated, operator):
    if simulated not in CUDA_KERNELS:
        pytest.skip("only CUDA's grid has this limit")
    x, table = paddle.ones([2**16, 1, 1, 8], "float16"), paddle.ones([1, 8], "float16")
    offsets = paddle.arange(2**16 + 1, dtype="int32")
    arguments = {
        "rope": (x, None, table, table),
        "attention": (x, x, x),
        "attention_varlen": (x[:, 0], x[:, 0], x[:, 0], offsets, offsets),
    }[operator]
    explanation = pf.explain(getattr(pf, operator), *arguments)
    assert explanation.backend == "paddle"
    assert simulated == "v100" or "65535" in explanation.rejected[VENDOR[simulated]]


def test_a_history_id_past_the_vocabulary_spoils_only_its_row():
    logits = pf.repetition_penalty(paddle.full([2, 3], 4.0), paddle.to_tensor([[0, 3], [1, -1]]), 2.0)
    np.testing.assert_array_equal(logits.numpy(), [[np.nan] * 3, [4, 2, 4]])
