"""Paddle's auto-parallel API, whose tensors no kernel can read. One rank is enough to make them."""

import copy

import paddle
import paddle.distributed as dist
import pytest

import paddle_fusion as pf
from tests.integrations import tiny
from tests.integrations.handwritten.layers import WIDTH, Block, Mlp, PartlyTurned, Rotary, positions, rows
from tests.integrations.tiny import assert_close


def mesh():
    return dist.ProcessMesh([0], dim_names=["x"])


def sharded(x):
    return dist.shard_tensor(x, mesh(), [dist.Replicate()])


def test_an_operator_names_the_cause():
    with pytest.raises(TypeError, match="x is an auto-parallel DistTensor"):
        pf.rms_norm(sharded(rows()), paddle.ones([WIDTH]))


@pytest.mark.parametrize("what", ["input", "mask", "all weights", "one weight", "one bias"])
def test_a_block_runs_its_own_forward(what):
    def run(block):
        if what == "all weights":
            dist.shard_layer(block, mesh())
        elif what.startswith("one"):
            name = what.split()[1]
            setattr(block.mlp.fc2, name, sharded(getattr(block.mlp.fc2, name)))
        x, mask = sharded(rows()) if what == "input" else rows(), paddle.zeros([2, 1, 5, 5])
        with paddle.no_grad():
            return block(x, sharded(mask) if what == "mask" else mask)[0].numpy()

    stock = Block()
    stock.eval()
    assert_close(run(tiny.patched(copy.deepcopy(stock))), run(stock))


def test_a_model_with_a_sharded_head_is_left_whole_and_trains():
    model = paddle.nn.Sequential(Mlp(), dist.shard_layer(Mlp(), mesh()))
    report = pf.patch(model, "bfloat16", verbose=False)
    assert not report and "auto-parallel" in report.left[""]
    model(rows()).square().mean().backward()
    assert model[0].fc1.weight.grad.numpy().any()


@paddle.no_grad()
def test_a_rotary_layer_gives_sharded_tables():
    stock = PartlyTurned(Rotary())
    layer = tiny.patched(copy.deepcopy(stock))
    layer.rotary_emb.inv_freq = sharded(layer.rotary_emb.inv_freq)
    assert_close(layer(rows(), positions()).numpy(), stock(rows(), positions()).numpy())


def test_packed_weights_refuse_a_sharded_input():
    pf.patch(layer := Mlp(), "float32", verbose=False)
    with pytest.raises(TypeError, match="auto-parallel"), paddle.no_grad():
        layer(sharded(rows()))


@pytest.mark.integration
@pytest.mark.parametrize("what", ["input", "weights"])
def test_a_librarys_model_trains(what):
    def run(model):
        ids = paddle.arange(3, 83).reshape([2, 40])
        if what == "weights":
            dist.shard_layer(model, mesh())
        loss = model(sharded(ids) if what == "input" else ids, labels=ids)[0]
        loss.backward()
        return loss.numpy()[None], model.lm_head.weight.grad.numpy()

    stock = tiny.formers("llama", "LlamaForCausalLM", "LlamaConfig", **tiny.TEXT)
    for found, expected in zip(run(tiny.patched(copy.deepcopy(stock))), run(stock), strict=True):
        assert_close(found, expected)
