"""A non-reentrant `recompute` needs a layer to save the same tensors in both of its passes."""

import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import paddle_fusion as pf
from tests.integrations.handwritten.layers import Block, Mlp, Rotary, Turning, positions, rows
from tests.integrations.tiny import assert_close


def test_a_hook_is_removed_before_backward():
    def gradient():
        layer.clear_gradients()
        hook = layer.fc1.register_forward_post_hook(lambda *_: None)
        y = recompute(layer, rows(), use_reentrant=False)
        hook.remove()
        y = y + recompute(layer, 2 * rows(), use_reentrant=False)  # which takes the other path
        y.square().sum().backward()
        return layer.fc1.weight.grad.numpy()

    layer = Mlp()
    expected = gradient()
    assert "" in pf.patch(layer, verbose=False).replaced
    assert_close(gradient(), expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_fused_call_comes_between_forward_and_backward(use_reentrant):
    def gradient():
        paddle.seed(0)
        (x := rows()).stop_gradient = False
        layer.train()
        y = recompute(layer, x, use_reentrant=use_reentrant)
        layer.eval()
        y = y + layer(x)
        layer.train()
        y.square().sum().backward()
        return x.grad.numpy()

    layer = Mlp(nn.Sequential(nn.Silu(), nn.Dropout(0.1)))
    expected = gradient()
    assert "" in pf.patch(layer, verbose=False).replaced
    assert_close(gradient(), expected)


@pytest.mark.slow
def test_the_mode_changes_before_backward():
    def gradient():
        block.clear_gradients()
        block.train()
        y = recompute(block, rows(), use_reentrant=False)[0]
        block.eval()
        y.square().sum().backward()
        return block.attn.q_proj.weight.grad.numpy()

    block = Block()
    expected = gradient()
    assert "" in pf.patch(block, verbose=False).replaced
    assert_close(gradient(), expected)


@pytest.mark.slow
def test_a_hook_that_is_added_before_backward_is_an_error(run_python):
    """In a process of its own, since a failed recomputation leaves Paddle's saved-tensor hooks in place."""
    script = """if True:
        from tests.integrations.test_recompute import Mlp, pf, pytest, recompute, rows
        pf.patch(layer := Mlp(), verbose=False)
        y = recompute(layer, rows(), use_reentrant=False)
        layer.fc1.register_forward_post_hook(lambda *_: None)
        with pytest.raises(Exception, match="cannot repeat that pass"):
            y.sum().backward()
        print("refused")
    """
    assert "refused" in run_python("-c", script).stdout


def test_the_keys_need_no_gradient():
    def gradient():
        layer.clear_gradients()
        recompute(layer, rows(), tables, use_reentrant=False)[0].square().sum().backward()
        return layer.q_proj.weight.grad.numpy()

    layer, tables = Turning(), Rotary()(None, positions())
    for parameter in layer.k_proj.parameters():
        parameter.stop_gradient = True
    expected = gradient()
    assert "" in pf.patch(layer, verbose=False).replaced
    assert_close(gradient(), expected)
