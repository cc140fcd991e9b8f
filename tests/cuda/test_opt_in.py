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


def is_decoding_or_normed(case):
    normed = case.operator in ("rope_qkv", "rope_append") and "k_norm" in case.tensors
    return normed or (case.operator == "paged_attention" and case.label in ("model", "model-chunks", "gaps"))


@pytest.mark.parametrize(
    "case",
    [*filter(is_decoding_or_normed, CASES), checks.CASES["paged_attention-splits-window"]],
    ids=lambda case: case.name,
)
def test_one_custom_op_serves_with_its_arguments_in_order(as_if_on_a_gpu, case):
    """On these tensors, the op runs its CPU kernel."""
    with pf.record_backends() as served:
        outputs = call(case, inputs_of(case, "float32"))
    assert served[case.operator, "cuda"] == 1
    for y, target in zip(outputs, checks.reference.expect(case, "float32").outputs, strict=True):
        assert target.error(y.numpy()) <= target.bound


@pytest.mark.parametrize(("queries", "backend"), [(32, "cuda"), (33, "paddle")])
def test_a_prefill_goes_to_the_next_backend(as_if_on_a_gpu, monkeypatch, queries, backend):
    gpu_order(monkeypatch, "1")
    pages, indices = paddle.ones([2, 1, 32, 8]), [[[0], [1]], [32, 32], [0, 1, queries]]
    with dispatch.in_scope((None, ())):
        chosen = pf.explain(
            pf.paged_attention, paddle.ones([queries, 1, 8]), pages, pages, *map(paddle.to_tensor, indices)
        )
    assert chosen.backend == backend


@pytest.mark.parametrize(
    ("size", "trains", "first"), [(256, False, "rope_qkv"), (258, False, "rms_norm"), (8, True, "rms_norm")]
)
def test_norms_that_rope_cannot_take_get_their_own_kernel(as_if_on_a_gpu, size, trains, first):
    qkv, table, gain = paddle.ones([1, 2, 3 * size]), paddle.ones([2, 4]), paddle.ones([size])
    gain.stop_gradient = not trains
    chosen = pf.explain(pf.rope_qkv, qkv, table, table, num_heads=1, num_kv_heads=1, q_norm=gain)
    assert (chosen.operator, chosen.backend) == (first, "cuda")


def test_it_says_why_it_declines(as_if_on_a_gpu, monkeypatch):
    def refusal(function, *arguments):
        with pytest.raises(ValueError, match="backend 'cuda' cannot") as raised:
            function(*arguments)
        return str(raised.value)

    x, table = paddle.ones([1, 2, 1, 4]), paddle.ones([2, 4])
    table.stop_gradient = False
    assert "x is float64" in refusal(pf.rms_norm, x.astype("float64"))
    assert "cos needs a gradient" in refusal(pf.rope, x, None, table, table)
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        assert "static graph" in refusal(pf.rms_norm, paddle.static.data("x", [2, 4]))
    monkeypatch.setattr(custom_ops, "cuda_failure", lambda: "nvcc is missing")
    assert "nvcc is missing" in refusal(pf.rms_norm, x)
    monkeypatch.setattr(cuda, "capability_of", lambda _: (7, 0))
    assert "below 7.5" in refusal(pf.rms_norm, x)


def test_it_declines_cpu_tensors():
    with pf.use_backend("cuda"), pytest.raises(ValueError, match="the tensors are on cpu"):
        pf.rms_norm(paddle.to_tensor([3.0, 4.0], place="cpu"))


def test_the_harness_needs_no_paddle_and_fails_without_a_gpu(run_python, tmp_path):
    (tmp_path / "paddle.py").write_text("raise SystemExit('Paddle was imported')")
    done = run_python("tools/check_cuda.py", check=False, CUDA_VISIBLE_DEVICES="", PYTHONPATH=str(tmp_path))
    assert done.returncode == 2 and "no GPU" in done.stderr
