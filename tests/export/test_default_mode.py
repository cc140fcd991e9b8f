"""The layers under `to_static`'s default mode, which follows bytecode and may break the graph."""

import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.core.dispatch import forget_decisions
from tests.integrations.test_own_family import Block
from tests.ops.helpers import assert_close, randn

MODES = [{}, {"weight_dtype": "int8"}, {"compute_dtype": "int8"}]


class Tower(paddle.nn.Layer):
    def __init__(self, **mode):
        super().__init__()
        self.norm = paddle.nn.LayerNorm(32)
        self.gate_up = pf.nn.FusedLinear(
            [randn(32, 20) / 6, randn(32, 20, seed=1) / 6], activation="swiglu", **mode
        )
        self.down = pf.nn.FusedLinear(randn(20, 32) / 4, **mode)
        self.attention = pf.nn.SiglipAttention(32, 2).pack(**mode)

    def forward(self, x):
        x = self.gate_up(x, x, self.norm, self.down)
        x = self.attention(x, norm=self.norm, residual=x)[0]
        return self.down(self.gate_up(self.attention(x)[0]))


def assert_same_when_compiled(layer, *inputs):
    layer.eval()
    with paddle.no_grad():
        expected = layer(*inputs)
        forget_decisions()
        assert_close(paddle.jit.to_static(layer, backend=None)(*inputs), expected)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_fused_layers(cpu_only, mode):
    assert_same_when_compiled(Tower(**mode), randn(1, 50, 32))


def test_a_first_call(cpu_only):
    forget_decisions()
    x = randn(3, 32)
    assert_close(paddle.jit.to_static(lambda x: pf.rms_norm(x) * 2, backend=None)(x), pf.rms_norm(x) * 2)


def test_merged_projections(cpu_only):
    block, angles = Block(), randn(9, 4).tile([2])
    pf.merge_qkv(block.self_attn)
    assert_same_when_compiled(block, randn(1, 9, 32), (angles.cos(), angles.sin()))


def test_a_patched_layer_by_itself(cpu_only):
    block, angles = Block(), randn(9, 4).tile([2])
    assert "" in pf.patch(block.mlp, verbose=False).replaced
    assert_same_when_compiled(block.mlp, randn(1, 9, 32))
    block = Block()
    assert "" in pf.patch(block, verbose=False).replaced
    assert_same_when_compiled(block, randn(1, 9, 32), (angles.cos(), angles.sin()))
