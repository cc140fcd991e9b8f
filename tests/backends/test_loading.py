"""A vendor op that cannot be loaded costs only itself, and `info` and `explain` say why."""

import json
import shutil
from pathlib import Path

import pytest

from paddle_fusion.backends.vendor import ops
from tools.simulated_device.build import plugin_folder

# Paddle has found the device by the time that `change` runs.
SCRIPT = """
import contextlib, io, json, os, pathlib
import paddle
from paddle.utils.cpp_extension import extension_utils

loads, load = [], extension_utils.load_op_meta_info_and_register_op
extension_utils.load_op_meta_info_and_register_op = lambda path: (loads.append(path), load(path))[1]

import paddle_fusion as pf
from paddle_fusion.cli import main

{change}
x = paddle.to_tensor([[3.0, 4.0]])
pf.rms_norm(x.cpu()), pf.swiglu(x)
facts = dict(early_loads=list(loads), loads=loads, explained=str(pf.explain(pf.rms_norm, x)))
facts["value"] = pf.rms_norm(x, eps=0).tolist()[0]
for name, flags in (("text", []), ("json", ["--json"])):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["info", *flags])
    facts[name] = output.getvalue()
print(json.dumps(facts))
"""
FUSED = ("rms_norm", "rope", "swiglu", "attention")


@pytest.fixture
def on_npu(simulate, tmp_path):
    def run(change="", **variables):
        (tmp_path / "script.py").write_text(SCRIPT.format(change=change))
        facts = json.loads(simulate("npu", tmp_path / "script.py", **variables).stdout)
        assert facts["value"] == pytest.approx([0.848528, 1.131371], abs=1e-6)
        operators = json.loads(facts["json"])["operators"]
        facts["lost"] = {name for name in FUSED if operators[name]["float16"]["backend"] != "npu"}
        return facts

    return run


@pytest.mark.slow
def test_libraries_load_late_by_full_path_once_and_past_a_broken_one(on_npu, tmp_path):
    """PaddleX's fault 10: it loads by bare name, and one failure silently skips the rest."""
    root = Path(shutil.copytree(plugin_folder("npu"), tmp_path / "npu"))
    broken = root / "libbroken.so"
    change = f"pathlib.Path({str(broken)!r}).write_text('not a library')"
    facts = on_npu(change, CUSTOM_DEVICE_ROOT=str(root), SIMULATED_MISSING_OP="fused_rope")
    assert facts["early_loads"] == []
    assert facts["loads"] == [str(broken), str(root / "libpaddle-custom-npu.so")]
    assert facts["lost"] == {"rope"}
    assert f"fused_rope is not registered: {broken} failed to register" in facts["text"]


@pytest.mark.slow
def test_unset_variable_costs_the_custom_ops_alone(on_npu):
    facts = on_npu("del os.environ['CUSTOM_DEVICE_ROOT']")
    assert facts["lost"] == {"rms_norm", "rope", "attention"}
    reason = "not npu: the op rms_norm_npu is not registered: CUSTOM_DEVICE_ROOT is unset"
    assert reason in facts["explained"]
    assert reason in facts["text"]


@pytest.mark.slow
def test_unknown_signature_is_never_called(on_npu):
    facts = on_npu(SIMULATED_NPU_ATTENTION="D", CUSTOM_DEVICE_BLACK_LIST="tanh,swiglu")
    assert facts["lost"] == {"attention", "swiglu"}
    assert "flash_attention_npu takes (tensor tensor tensor tensor? tensor? tensor?" in facts["text"]
    assert "bool int); expected" in facts["text"]
    assert "CUSTOM_DEVICE_BLACK_LIST keeps swiglu off the device" in facts["text"]


@pytest.mark.parametrize(
    ("root", "reason"),
    [
        ("", "CUSTOM_DEVICE_ROOT is empty"),
        ("{0}/missing", "CUSTOM_DEVICE_ROOT is '{0}/missing', which is not a folder"),
        ("{0}", "no library in {0} has it"),
    ],
)
def test_reason_names_what_is_wrong_with_the_folder(monkeypatch, tmp_path, root, reason):
    monkeypatch.setenv("CUSTOM_DEVICE_ROOT", root.format(tmp_path))
    monkeypatch.setattr(ops, "_load_libraries", ops._load_libraries.__wrapped__)
    absence = ops.CustomOp("absent_op", ("float32",), ("tensor",)).absence("npu")
    assert absence == f"the op absent_op is not registered: {reason.format(tmp_path)}"
