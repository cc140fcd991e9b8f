"""Which backend serves, how to ask, and how to choose."""

from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.core import dispatch
from paddle_fusion.native import loader
from tests.ops.helpers import assert_close, randn


def test_explain_names_the_backend_and_those_passed_over(native):
    assert pf.explain(pf.rms_norm, randn(2, 8)) == dispatch.Explanation("rms_norm", "cpu", "cpu", {})
    explanation = pf.explain(pf.rms_norm, randn(2, 8, dtype="float64"), eps=0.1)
    assert (explanation.backend, list(explanation.rejected)) == ("paddle", ["cpu"])
    assert str(explanation).startswith("rms_norm on cpu: served by paddle\n  not cpu: x is float64")


def test_explain_runs_no_kernel():
    x = randn(2, 8)
    assert pf.explain(pf.masked_softmax_, x).operator == "masked_softmax_"
    assert_close(x, randn(2, 8), 0)


def test_explain_refuses_what_the_call_would_and_what_is_no_operator():
    with pytest.raises(ValueError, match="weight has shape"):
        pf.explain(pf.rms_norm, randn(2, 8), randn(7))
    with pytest.raises(TypeError, match="calls no paddle_fusion operator"):
        pf.explain(paddle.exp, randn(2))


def test_a_backend_without_a_gradient_is_passed_over_only_when_one_is_needed(native):
    x = randn(2, 8)
    assert pf.explain(pf.masked_softmax, x).backend == "cpu"
    x.stop_gradient = False
    assert "needs a gradient" in pf.explain(pf.masked_softmax, x).rejected["cpu"]
    with paddle.no_grad():
        assert pf.explain(pf.masked_softmax, x).backend == "cpu"


def test_a_backend_asked_for_by_name_serves_or_raises(native):
    x = randn(1, 2, 1, 300)
    with pf.use_backend("cpu"), pytest.raises(ValueError, match=r"'cpu' cannot: .*head size"):
        pf.attention(x, x, x)
    with pf.use_backend("npu"), pytest.raises(ValueError, match="'npu' cannot: the tensors are on cpu"):
        pf.rms_norm(x)


@pytest.mark.parametrize("name", ["triton", "", None])
def test_an_unknown_backend_is_refused_with_the_known_ones(name):
    with pytest.raises(ValueError, match=r"expected one of cpu, .*paddle"), pf.use_backend(name):
        pass


def test_use_backend_nests_unwinds_and_stays_in_its_thread(native):
    def chosen():
        return pf.explain(pf.swiglu, randn(2, 8)).backend

    with pf.use_backend(" Paddle"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), pf.use_backend("cpu"):
            raise KeyError(chosen())
        assert (chosen(), pool.submit(chosen).result()) == ("paddle", "cpu")
    assert chosen() == "cpu"


def test_record_backends_counts_calls_in_nested_blocks():
    x = randn(2, 8)
    with pf.use_backend("paddle"), pf.record_backends() as outer:
        pf.rms_norm(x)
        with pf.record_backends() as inner:
            pf.swiglu(pf.rms_norm(x))
    pf.rms_norm(x)
    assert inner == {("rms_norm", "paddle"): 1, ("swiglu", "paddle"): 1}
    assert outer == {("rms_norm", "paddle"): 2, ("swiglu", "paddle"): 1}


def test_decisions_are_cached_in_bounded_memory(monkeypatch):
    operator, checked = dispatch.OPERATORS["rms_norm"], []
    monkeypatch.setattr(operator, "check", lambda call: checked.append(call.x.shape[0]))
    monkeypatch.setattr(operator, "_decisions", {})
    monkeypatch.setattr(dispatch, "_MAX_DECISIONS", 4)
    for rows in (1, 1, 2, 1, 2, *range(3, 12)):
        pf.rms_norm(randn(rows, 8))
    assert checked == list(range(1, 12))
    assert len(operator._decisions) <= 4


def test_without_the_native_libraries_the_fallback_serves_and_says_why(cpu_only, monkeypatch, request):
    monkeypatch.setattr(loader, "failure", lambda: "no compiler")
    request.addfinalizer(dispatch.forget_decisions)
    dispatch.forget_decisions()
    explanation = pf.explain(pf.rms_norm, randn(2, 8))
    assert (explanation.backend, explanation.rejected) == ("paddle", {"cpu": "no compiler"})


def test_an_operator_may_have_one_argument(monkeypatch):
    monkeypatch.setattr(dispatch, "OPERATORS", {})

    class Unary(dispatch.Operator, name="unary"):
        x: paddle.Tensor

    (argument,) = Unary.arguments(Unary(x := randn(3, 2)))
    assert argument is x
