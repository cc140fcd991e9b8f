"""The case list against the float64 reference: every backend, dtype, instruction set and thread count."""

import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.native import loader
from paddle_fusion.testing.cases import CASES, DTYPES
from paddle_fusion.testing.reference import expect
from paddle_fusion.testing.verify import call, inputs_of, to_array, verify
from tests.ops.helpers import every_other, is_native, offset, over, transposed

ON_CPU = pf.get_env_device() == "cpu"
MODEL_LIKE = [case for case in CASES if case.label.startswith("model")]
THREADED = [case for case in CASES if case.label.startswith(("many-", "tiles", "decode-long", "few-"))]


def assert_right(case, dtype, **options):
    verdict = verify(case, dtype, **options)
    assert verdict.ok, f"{verdict.faults} on {verdict.backends} with {options.get('gradients')=}"
    return verdict.backends


@pytest.mark.parametrize(
    "dtype", [pytest.param(x, marks=() if x == "float32" else pytest.mark.slow) for x in DTYPES]
)
@over(CASES)
def test_fallback(case, dtype):
    assert assert_right(case, dtype, gradients=True, backend="paddle") == ("paddle",)


@pytest.mark.parametrize("dtype", DTYPES)
@over(CASES if ON_CPU else [])
def test_native_on_every_instruction_set(case, dtype, set_isa, set_threads):
    expected = expect(case, dtype, gradients=True)
    for isa in loader.supported_isas():
        set_isa(isa)
        for threads, gradients in ((1, False), (1, True), (3, False), (3, True))[
            : 4 if case in THREADED else 2
        ]:
            set_threads(threads)
            served = assert_right(case, dtype, gradients=gradients, expected=expected)
            assert served == ("cpu",) or not is_native(case, gradients), (isa, gradients)


@over([] if ON_CPU else CASES)
def test_accelerator(case):
    for dtype in DTYPES:
        expected = expect(case, dtype, gradients=True)
        for gradients in (False, True):
            assert_right(case, dtype, gradients=gradients, expected=expected)


@over(case for case in CASES if case.label in ("model", "softcap", "halves-10-of-17", "exact", "no-rows"))
def test_float64_is_served_by_the_fallback(case, cpu_only):
    assert assert_right(case, "float64", gradients=True) == ("paddle",)


@pytest.mark.parametrize("layout", [every_other, transposed, offset])
@over(
    case for case in MODEL_LIKE if case.label in ("model", "model-positions", "model-padded", "model-merged")
)
def test_strided_inputs_and_incoming_gradients(case, layout):
    for dtype in ("float32", "bfloat16"):
        expected = expect(case, dtype, gradients=True)
        for backend, gradients in (("paddle", True), (None, False), (None, True)):
            assert_right(
                case, dtype, gradients=gradients, backend=backend, expected=expected, make_tensor=layout
            )


@over(THREADED)
def test_results_do_not_vary_from_run_to_run(case, set_threads):
    def run():
        tensors = inputs_of(case, "float32")
        trained = [] if case.operator.endswith("_") else [tensors[name] for name in case.trainable]
        for x in trained:
            x.stop_gradient = False
        outputs = call(case, tensors)
        if trained:
            paddle.autograd.backward(outputs, [y.detach() for y in outputs])
        return [to_array(x).tobytes() for x in (*outputs, *(x.grad for x in trained))]

    set_threads(3)
    assert run() == run() == run()
