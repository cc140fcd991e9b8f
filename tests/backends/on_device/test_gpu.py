"""Cards and builds that lack a kernel, and the separately built RMSNorm packages."""

import sys
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.base import core
from paddle.incubate.nn import functional as incubate

import paddle_fusion as pf
from paddle_fusion.testing import cases, spec
from paddle_fusion.testing.inputs import normal, weight
from paddle_fusion.testing.operators.attention import attention
from paddle_fusion.testing.verify import call, inputs_of, to_array, verify

SMALL = attention("small", 1, 16, 16, (2, 2), 72, causal=True)
WIDE = attention("wide", 1, 4, 4, (1, 1), 256)
NORM = spec.case("rms_norm", "mixed", x=normal(3, 64), weight=weight(64, "bfloat16"))


@pytest.fixture(autouse=True)
def only_gpu(simulated, request):
    if simulated != "gpu":
        pytest.skip("only for the simulated GPU")
    request.getfixturevalue("afresh")


def served(case, dtype, gradients=False):
    verdict = verify(case, dtype, gradients=gradients)
    assert verdict.ok, verdict
    return verdict.backends[0]


def rejected(case, dtype):
    return pf.explain(call, case, inputs_of(case, dtype)).rejected


def hide_kernels(monkeypatch, hidden):
    registry = {
        name: [variant for variant in variants if not hidden(name, variant)]
        for name, variants in core._get_registered_phi_kernels("function").items()
    }
    monkeypatch.setattr(core, "_get_registered_phi_kernels", lambda kind: registry)


@pytest.mark.parametrize(
    ("capability", "case", "dtype", "gradients", "backend"),
    [
        ((7, 0), SMALL, "float16", True, "memory_efficient"),
        ((7, 5), SMALL, "float16", False, "memory_efficient"),
        ((7, 5), SMALL, "bfloat16", False, "paddle"),
        ((3, 7), SMALL, "float16", False, "paddle"),
        ((8, 0), SMALL, "float16", False, "incubate"),
        ((12, 0), SMALL, "bfloat16", True, "incubate"),
        ((8, 6), WIDE, "float16", False, "incubate"),
        ((8, 6), WIDE, "float16", True, "memory_efficient"),
        ((9, 0), WIDE, "float16", True, "incubate"),
    ],
)
def test_each_card_gets_the_best_attention_it_can_run(
    monkeypatch, capability, case, dtype, gradients, backend
):
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda card=None: capability)
    assert served(case, dtype, gradients) == backend
    if capability < (8, 0):
        assert "compute capability is {}.{}".format(*capability) in rejected(case, dtype)["incubate"]


def test_a_build_whose_flash_attention_throws(monkeypatch):
    def throw(*_):
        raise NotImplementedError("FlashAttention is unsupported, please check the GPU compatibility")

    monkeypatch.setattr(paddle._C_ops, "flash_attn", throw)
    with pytest.warns(RuntimeWarning, match="flash_attn on gpu is passed over"):
        assert served(SMALL, "float16") == "memory_efficient"
    assert "FlashAttention is unsupported" in rejected(SMALL, "float16")["incubate"]


def test_newer_names_are_not_needed(monkeypatch):
    for name in ("fused_rms_norm_ext", "fast_rms_norm", "swiglu"):
        monkeypatch.delattr(incubate, name, raising=False)
    assert served(NORM, "float32") == "incubate"


def test_a_name_without_a_kernel(monkeypatch):
    hide_kernels(monkeypatch, lambda name, _: "rms_norm" in name)
    assert served(NORM, "float32") == "paddle"
    assert "kernel for gpu" in rejected(NORM, "float32")["incubate"]


def test_a_kernel_without_a_gradient(monkeypatch):
    hide_kernels(monkeypatch, lambda name, _: "rms_norm" in name and name.endswith("_grad"))
    assert [served(NORM, "float32", gradients) for gradients in (False, True)] == ["incubate", "paddle"]


def test_a_missing_bfloat16_kernel_means_float32_arithmetic(monkeypatch):
    hide_kernels(monkeypatch, lambda _, variant: "bfloat16" in variant)
    dtypes, swiglu = [], paddle._C_ops.swiglu
    monkeypatch.setattr(paddle._C_ops, "swiglu", lambda x, y: dtypes.append(x.dtype) or swiglu(x, y))
    assert served(spec.case("swiglu", "merged", x=normal(3, 16)), "bfloat16") == "incubate"
    assert set(dtypes) == {paddle.float32}


def test_an_empty_fused_ln_folder(monkeypatch, tmp_path):
    (tmp_path / "fused_ln").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert served(NORM, "float32", gradients=True) == "incubate"
        reasons = rejected(NORM, "float32")
    finally:
        del sys.modules["fused_ln"]
    assert "has no attribute 'fused_rms_norm'" in reasons["fused_ln"]
    assert "No module named 'fast_ln'" in reasons["fast_ln"]


@pytest.mark.parametrize(
    ("package", "function"), [("fused_ln", "fused_rms_norm"), ("fast_ln", "fast_rms_norm")]
)
def test_an_installed_package_serves_the_widths_it_knows(monkeypatch, package, function):
    def rms_norm(x, scale, epsilon):
        if x.shape[-1] != 64:
            raise RuntimeError("unsupported hidden size")
        wide = x.astype("float32")
        inverse = paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + epsilon)
        return (wide * inverse * scale.astype("float32")).astype(scale.dtype), inverse

    monkeypatch.setitem(sys.modules, package, SimpleNamespace(**{function: rms_norm}))
    assert {served(NORM, dtype, gradients=True) for dtype in cases.DTYPES} == {package}
    x = paddle.to_tensor([3.0, 4.0])
    with pytest.warns(RuntimeWarning, match=function):
        assert "unsupported hidden size" in pf.explain(pf.rms_norm, x).rejected[package]
    np.testing.assert_allclose(to_array(pf.rms_norm(x, eps=0)), [0.848528, 1.131371], atol=1e-6)
