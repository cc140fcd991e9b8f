"""`patch` never replaces a layer's fused call with a portable one."""

import pytest

import paddle_fusion as pf
from tests.backends.on_device.contract import ATTENTION, VENDOR
from tests.integrations import blocks


def is_left(layer):
    return "calls a fused" in str(pf.patch(layer, verbose=False))


@pytest.mark.parametrize("fused", [False, True])
def test_a_norm(simulated, fused):
    norm = blocks.Norm(blocks.config_for(0), 32)
    norm.fuse_rms_norm = fused
    assert is_left(norm) == (fused and simulated not in VENDOR)


@pytest.mark.slow
def test_attention(simulated):
    config = blocks.config_for(0)
    config.head_dim = 12  # which FlashAttention does not take
    block = blocks.Block(config)
    blocks.randomise(block, 0)
    block.eval()
    block.self_attn._supports_sdpa = True
    has_kernel = any(12 in kernel.head_sizes for kernel in ATTENTION.get(simulated, ()))
    assert is_left(block.self_attn.to(dtype="float16")) == (not has_kernel)
