"""The case list covers every operator, and each case exercises what it claims to."""

import numpy as np
import pytest

import paddle_fusion as pf
from paddle_fusion.core import dispatch
from paddle_fusion.testing.cases import BENCHMARKS, CASES
from paddle_fusion.testing.operators import OPERATORS
from paddle_fusion.testing.verify import call, inputs_of, prepare, to_array
from tests.ops.helpers import is_native, over

MODEL = [case for case in CASES if case.label == "model"]


def test_every_operator_has_an_entry_cases_a_model_case_and_a_benchmark():
    assert set(OPERATORS) == set(dispatch.OPERATORS)
    for cases in (CASES, MODEL, BENCHMARKS):
        assert {case.operator for case in cases} == set(dispatch.OPERATORS)
        assert len({case.name for case in cases}) == len(cases)


@over(case for case in CASES if is_native(case, gradients=False))
def test_a_case_reaches_the_kernel_that_it_names(native, case):
    with pf.record_backends() as served:
        call(case, inputs_of(case, "float32"))
    others = {"moe_experts": ("linear", "mlp", "moe_route"), "decoder_step": ("sample",)}  # that run with it
    assert set(served) - {(name, "cpu") for name in others.get(case.operator, ())} == {(case.operator, "cpu")}


@over(case for case in MODEL if not OPERATORS[case.operator].overwrites)
def test_a_prepared_call_can_be_repeated(case):
    prepared = prepare(case, inputs_of(case, "float32"))

    def run():
        result = prepared.run()
        outputs = result if isinstance(result, tuple) else (result,)
        return [to_array(y).tobytes() for y in (*outputs, *prepared.state()) if y is not None]

    assert run() == run()


@over(["linear_cross_entropy-many-chunks", "linear_cross_entropy-many-chunks-sharp"])
def test_the_chunked_losses_reach_every_chunk(case):
    arrays = case.arrays()
    logits = arrays["hidden"] @ arrays["weight"]
    rows, vocab_size = logits.shape
    chunk = 2**21 // rows
    assert set(arrays["labels"]) == {-100, *range(vocab_size)}
    assert set(logits.argmax(1) // chunk) == {0, 1, 2}


def assert_baseline_agrees(case, tolerance):
    options = {name: x for name, x in case.options.items() if name != "layout"}
    plain = OPERATORS[case.operator].baseline(**inputs_of(case, "float32"), **options)
    fused = call(case, inputs_of(case, "float32"))
    for found, expected in zip(plain if isinstance(plain, tuple) else [plain], fused, strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(to_array(found), to_array(expected), rtol=tolerance, atol=tolerance)


@over(
    [case for case in MODEL if case.operator != "rope"]
    + ["rope-model-equal-heads", "attention-model-grouped"]
)
def test_plain_paddle_does_the_same_work(cpu_only, case):
    assert_baseline_agrees(case, 1e-5)


@pytest.mark.slow
@over(BENCHMARKS)
def test_plain_paddle_does_the_same_work_at_full_size(cpu_only, case):
    assert_baseline_agrees(case, 2e-2 if case.options.get("weight_dtype") else 1e-4)
