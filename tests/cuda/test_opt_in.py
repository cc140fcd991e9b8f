"""Which calls the `cuda` backend takes, and that it takes none unasked."""

import dataclasses

import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.backends import cuda
from paddle_fusion.core import dispatch
from paddle_fusion.native import custom_ops
from paddle_fusion.testing.cases import CASES
from paddle_fusion.testing.verify import call, inputs_of
from tools.cuda_harness import checks

pytestmark = pytest.mark.slow
FIRST_PART = {
    "linear": "matmul",
    "normed_linear": "rms_norm",
    "mlp": "rms_norm",
    "cached_attention": "attention",
    "append_attention": "rope_append",
    "paged_attention": "attention",
    "decoder_step": "rms_norm",
    "moe_experts": "matmul",
}


def gpu_order(monkeypatch, setting, device="gpu"):
    monkeypatch.setenv("PADDLE_FUSION_CUDA", setting)
    monkeypatch.setitem(
        dispatch.BACKENDS, "cuda", dataclasses.replace(cuda.BACKEND, automatic=cuda.is_enabled())
    )
    return [backend.name for backend in dispatch.candidates(device)]


@pytest.mark.parametrize(("off", "on"), [("", "1"), ("0", " True "), ("OFF", "on")])
def test_the_setting_only_puts_cuda_first(monkeypatch, off, on):
    usual = gpu_order(monkeypatch, off)
    assert "cuda" not in usual
    assert gpu_order(monkeypatch, on) == ["cuda", *usual]
    assert "cuda" not in gpu_order(monkeypatch, on, "rocm") + gpu_order(monkeypatch, on, "cpu")


def test_an_unknown_setting_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match="PADDLE_FUSION_CUDA is 'first'; expected 1 or 0"):
        gpu_order(monkeypatch, "first")


@pytest.fixture
def as_if_on_a_gpu(cpu_only, monkeypatch):
    """Dispatch takes CPU tensors for those of an H100, and `cuda` is asked for by name."""
    monkeypatch.setattr(dispatch, "device_of", lambda _: "gpu")
    monkeypatch.setattr(cuda, "capability_of", lambda _: (9, 0))
    monkeypatch.setattr(custom_ops, "cuda_failure", lambda: None)
    dispatch.forget_decisions()
    with pf.use_backend("cuda"):
        yield
    dispatch.forget_decisions()


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.label == "model"], ids=lambda case: case.name
)
def test_it_takes_the_operators_whose_kernels_are_checked(as_if_on_a_gpu, case):
    checked = {known.operator for known in checks.CASES.values()}
    checked |= {"repetition_penalty", "rope_append"}  # as the in-place form, and as rope_qkv into a cache
    # An operator that is composed of others is taken or declined by its first part.
    first = FIRST_PART.get(case.operator, case.operator)
    if first in checked:
        assert pf.explain(call, case, inputs_of(case, "bfloat16")).backend == "cuda"
    else:
        with pytest.raises(ValueError, match=f"it has no {first} kernel"):
            call(case, inputs_of(case, "float32"))


def test_it_says_why_it_declines(as_if_on_a_gpu, monkeypatch):
    def refusal(function, *arguments):
        with pytest.raises(ValueError, match="backend 'cuda' cannot") as raised:
            function(*arguments)
        return str(raised.value)

    x, table = paddle.ones([1, 2, 1, 4]), paddle.ones([2, 4])
    table.stop_gradient = False
    assert "x is float64" in refusal(pf.rms_norm, x.astype("float64"))
    assert "cos needs a gradient" in refusal(pf.rope, x, None, table, table)
    monkeypatch.setattr(cuda, "capability_of", lambda _: (7, 0))
    assert "below 7.5" in refusal(pf.rms_norm, x)
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        assert "static graph" in refusal(pf.rms_norm, paddle.static.data("x", [2, 4]))
    monkeypatch.setattr(custom_ops, "cuda_failure", lambda: "nvcc is missing")
    assert "nvcc is missing" in refusal(pf.rms_norm, x)


def test_it_declines_cpu_tensors():
    with pf.use_backend("cuda"), pytest.raises(ValueError, match="the tensors are on cpu"):
        pf.rms_norm(paddle.to_tensor([3.0, 4.0], place="cpu"))


def test_the_harness_needs_no_paddle_and_fails_without_a_gpu(run_python, tmp_path):
    (tmp_path / "paddle.py").write_text("raise SystemExit('Paddle was imported')")
    done = run_python("tools/check_cuda.py", check=False, CUDA_VISIBLE_DEVICES="", PYTHONPATH=str(tmp_path))
    assert done.returncode == 2 and "no GPU" in done.stderr
