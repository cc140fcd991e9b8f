"""Device detection and `PADDLE_FUSION_DEVICE`."""

import json
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion import fusion_ops
from paddle_fusion.core import device
from paddle_fusion.testing.verify import to_array, to_tensor


@pytest.fixture
def build(monkeypatch, cpu_only):
    """Makes Paddle describe itself as another build. Returns the devices that were then set."""

    def pretend(name):
        chosen = []
        monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: name in ("cuda", "rocm"))
        monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: name == "rocm")
        monkeypatch.setattr(paddle, "is_compiled_with_xpu", lambda: name == "xpu")
        monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(device.core, "get_xpu_device_count", lambda: 2, raising=False)
        plugins = [] if name in ("cpu", "cuda", "rocm", "xpu") else [name]
        monkeypatch.setattr(paddle.device, "get_all_custom_device_type", lambda: plugins)
        monkeypatch.setattr(device.core, "get_custom_device_count", lambda _: 2)
        monkeypatch.setattr(paddle, "set_device", chosen.append)
        return chosen

    return pretend


@pytest.mark.parametrize(("name", "expected"), [("cuda", "gpu"), ("rocm", "rocm")])
def test_paddlex_fault_1_rocm_is_reachable(build, monkeypatch, name, expected):
    """A ROCm build also says that it is compiled with CUDA."""
    build(name)
    gpu_place = SimpleNamespace(set_place=lambda _: None, is_gpu_place=lambda: True)
    monkeypatch.setattr(device, "core", SimpleNamespace(Place=lambda: gpu_place))
    assert pf.get_env_device() == expected
    assert device.present_devices() == {"cpu": 1, expected: 2}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_paddlex_faults_3_and_12_the_cpu_has_every_operator(cpu_only, dtype):
    x, tolerance = to_tensor(np.array([[[[3.0, 4.0]]]]), dtype), 1e-6 if dtype == "float32" else 1e-2

    def quarter_turn(_, seq_len):
        return (to_tensor(np.full((1, seq_len, 1, 2), value), dtype) for value in (0.0, 1.0))

    for result, expected in (
        (fusion_ops.fusion_rms_norm(x, to_tensor(np.ones(2), dtype), 0.0), [0.848528, 1.131371]),
        (fusion_ops.fusion_rope(x, x, x, None, None, None, quarter_turn)[0], [-4, 3]),
        (fusion_ops.swiglu(x), [11.430890]),
    ):
        assert result.dtype == x.dtype
        np.testing.assert_allclose(to_array(result).ravel(), expected, rtol=tolerance)


@pytest.mark.parametrize(
    ("name", "request_", "expected"),
    [
        ("cuda", "", []),
        ("cuda", " Auto ", []),
        ("cuda", "CPU", ["cpu"]),
        ("cuda", "cpu:0", ["cpu"]),
        ("cuda", "CUDA:1", ["gpu:1"]),
        ("rocm", "dcu", ["gpu"]),
        ("rocm", "gpu:1", ["gpu:1"]),
        ("rocm", "ROCm", ["gpu"]),
        ("xpu", "xpu:1", ["xpu:1"]),
        ("intel_hpu", "HPU", ["intel_hpu"]),
        ("FakeDevice", "fakedevice:1", ["FakeDevice:1"]),
    ],
)
def test_variable_takes_any_case_and_aliases(build, monkeypatch, name, request_, expected):
    chosen = build(name)
    monkeypatch.setenv("PADDLE_FUSION_DEVICE", request_)
    device.apply_device_variable()
    assert chosen == expected


@pytest.mark.parametrize(
    "request_", ["npu", "rocm", "gpu:2", "gpu:-1", "gpu:", "gpu:one", "gpu:0,1", "cpu:1"]
)
def test_absent_device_is_an_error_that_lists_those_present(build, monkeypatch, request_):
    chosen = build("cuda")
    monkeypatch.setenv("PADDLE_FUSION_DEVICE", request_)
    with pytest.raises(ValueError, match=f"is '{request_}', but the devices present are: cpu, gpu:0, gpu:1$"):
        device.apply_device_variable()
    assert chosen == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "request_", "expected"),
    [
        ("npu", "NPU:1", ["npu", "Place(npu:1)", "npu"]),
        ("iluvatar_gpu", "iluvatar_gpu", ["iluvatar_gpu", "Place(iluvatar_gpu:0)", "iluvatar_gpu"]),
        ("sdaa", "sdaa", ["sdaa", "Place(sdaa:0)", "paddle"]),
    ],
)
def test_variable_sets_paddles_default_device(simulate, tmp_path, plugin, request_, expected):
    (tmp_path / "script.py").write_text(
        "import json, paddle, paddle_fusion as pf\n"
        "x = paddle.to_tensor([[3.0, 4.0]])\n"
        "place, backend = pf.rms_norm(x).place, pf.explain(pf.rms_norm, x).backend\n"
        "print(json.dumps([pf.get_env_device(), str(place), backend]))"
    )
    assert (
        json.loads(simulate(plugin, tmp_path / "script.py", PADDLE_FUSION_DEVICE=request_).stdout) == expected
    )
