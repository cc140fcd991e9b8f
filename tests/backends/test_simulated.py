"""Starts the tests in `on_device`, and the command line, on each simulated device."""

import json

import pytest

from tests.backends.on_device.contract import dtypes_of
from tools.simulated_device.devices import DEVICES

PLUGINS = ("npu", "mlu", "gcu", "intel_hpu")
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:hypothesispytest")
ON_DEVICE = "tests/backends/on_device"
# What .ci/run leaves out on a device; .ci/platforms runs it all. The fallback is the same code everywhere, so
# two devices run all of its cases. The last three have no adapter of their own.
LEFT_OUT = dict.fromkeys(("mlu", "gcu", "intel_hpu", "xpu", "iluvatar_gpu", "metax_gpu"), "platforms")
LEFT_OUT |= dict.fromkeys(("v100", "rocm", "sdaa"), "slow or platforms")


@pytest.mark.parametrize(
    "device",
    [pytest.param(x, marks=pytest.mark.platforms if x in LEFT_OUT else pytest.mark.slow) for x in DEVICES],
)
def test_every_case_on_device(simulate, device):
    simulate(device, *PYTEST, ON_DEVICE, "-m", "not integration")


@pytest.mark.slow
@pytest.mark.parametrize("device", LEFT_OUT)
def test_the_chief_cases_on_device(simulate, device):
    simulate(device, *PYTEST, ON_DEVICE, "-m", f"not (integration or {LEFT_OUT[device]})")


@pytest.mark.integration
@pytest.mark.parametrize(
    "device",
    [x if x == "iluvatar_gpu" else pytest.param(x, marks=pytest.mark.platforms) for x in DEVICES],
)
def test_a_patched_model_on_device(simulate, device):
    simulate(device, *PYTEST, f"{ON_DEVICE}/test_patched_model.py", "-m", "integration")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["A", "B"])
def test_older_npu_attention(simulate, form):
    selection = ("-m", "not (integration or platforms)", "-k", "attention")
    simulate("npu", *PYTEST, ON_DEVICE, *selection, SIMULATED_NPU_ATTENTION=form)


@pytest.mark.slow
def test_older_gcu_rope(simulate):
    simulate("gcu", *PYTEST, f"{ON_DEVICE}/test_cases.py", "-k", "rope", SIMULATED_OLD_GCU_ROPE="1")


@pytest.mark.parametrize(
    ("device", "every_dtype"),
    [
        *(pytest.param(x, False, marks=pytest.mark.slow) for x in ("npu", "mlu")),
        *(pytest.param(x, True, marks=pytest.mark.platforms) for x in PLUGINS),
    ],
)
def test_check_passes_with_the_vendor_serving(simulate, device, every_dtype):
    dtypes = dtypes_of(device) if every_dtype else ["float16"]
    options = "--json", "--dtype", *dtypes
    done = simulate(device, "-m", "paddle_fusion", "check", *options, PADDLE_FUSION_DEVICE=device)
    report = json.loads(done.stdout)
    assert (report["device"], report["failed"], report["skipped"]) == (device, 0, 0)
    assert report["failed_trials"] == {}
    assert sum(result["operator"] == "generation" for result in report["results"]) == len(dtypes)
    served = {result["operator"] for result in report["results"] if result["backend"] == device}
    expected = {"rms_norm", "add_rms_norm", "rope", "rope_qkv", "attention", "attention_varlen"}
    expected |= {"rope_append", "cached_attention", "append_attention"}  # composed of those
    # An MLU has no SwiGLU, and its attention takes no mask.
    assert served == expected | (set() if device == "mlu" else {"swiglu", "paged_attention"})
