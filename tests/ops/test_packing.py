"""The native packer against NumPy, and against the pure-Paddle one that other devices use."""

import json

import numpy as np
import paddle
import pytest

from paddle_fusion.native import loader
from paddle_fusion.ops import weight as weights
from paddle_fusion.testing.reference import round_to
from paddle_fusion.testing.verify import to_array
from tests.ops.helpers import every_other, randn, tensor, transposed

pytestmark = pytest.mark.usefixtures("native")

MEMORY = """
import json, paddle, paddle_fusion as pf
from paddle_fusion.integrations import MLP
from tools.benchmarks.memory import resident_mib

class Mlp(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        zeros = paddle.nn.initializer.Constant(0.0)
        self.up, self.down = paddle.nn.Linear(1024, 1024, zeros), paddle.nn.Linear(1024, 1024, zeros)
        self.act = paddle.nn.ReLU()

def model():
    return paddle.nn.Sequential(*(Mlp() for _ in range(25)))  # 200 MiB

def patched():
    layers = model()
    pf.patch(layers, "int8", rules={Mlp: MLP("up", "act", "down")}, verbose=False)
    return layers

def fused():
    return [pf.nn.FusedLinear.from_linear(x.up, x.down, weight_dtype="int8") for x in model()]

paddle.zeros([6 << 20])  # freeing it makes glibc keep smaller blocks on its heap
report, kept = {}, []
for build in (patched, fused):
    before = resident_mib()
    kept.append(build())
    report[build.__name__] = resident_mib() - before
print(json.dumps(report))
"""


def as_kept(values, weight_dtype):
    if weight_dtype != "int8":
        return round_to(values, weight_dtype)
    scales = np.abs(values).max(0) / np.float32(127)
    return np.round(values / scales) * scales


@pytest.mark.parametrize("layout", [tensor, transposed, every_other])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("weight_dtype", weights.WEIGHT_DTYPES)
def test_unpacking_gives_the_rounded_weight(weight_dtype, dtype, layout, set_isa):
    for isa, shape in zip(loader.supported_isas()[::-1], [(130, 277), (1, 1), (37, 16)], strict=False):
        set_isa(isa)
        values = to_array(randn(*shape, dtype=dtype)).astype("float32")
        packed = weights.pack(layout(values, dtype), weight_dtype)
        np.testing.assert_array_equal(to_array(weights.unpack(packed)), as_kept(values, weight_dtype))


@pytest.mark.parametrize("weight_dtype", weights.WEIGHT_DTYPES)
def test_pure_paddle_writes_the_same_panels(weight_dtype):
    weight = randn(19, 35)
    ours, portable = weights.pack(weight, weight_dtype), weights.pack_in_paddle(weight, weight_dtype)
    assert ours.format == portable.format
    np.testing.assert_array_equal(ours.data.numpy(), portable.data.numpy())
    np.testing.assert_allclose(
        to_array(weights.unpack(ours)), to_array(weights.unpack_in_paddle(portable)), 2e-7
    )


@pytest.mark.parametrize("pack", [weights.pack, weights.pack_in_paddle])
def test_int8_keeps_a_tiny_column(pack):
    packed = pack(tensor([[1e-30, 0, 1], [1e-30, 0, 1]]), "int8")
    np.testing.assert_allclose(to_array(weights.unpack(packed)).sum(0), [2e-30, 0, 2], rtol=1e-6)


@pytest.mark.parametrize(("weight_dtype", "value"), [("int8", np.nan), ("int8", -np.inf), ("float16", 65520)])
def test_a_value_that_the_format_cannot_hold_is_refused(weight_dtype, value):
    weight = paddle.ones([300, 300])
    weight[299, 200] = value
    with pytest.raises(ValueError, match=f"expected values that {weight_dtype} can hold"):
        weights.pack(weight, weight_dtype)


def test_the_wide_weights_memory_goes_back_to_the_system(run_python):
    report = json.loads(run_python("-c", MEMORY).stdout)
    assert max(report.values()) < 50 + 25, report  # the packed weights take 50 MiB
