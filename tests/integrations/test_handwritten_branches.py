"""Hand-written layers with a branch or a call that the usual float32 call never shows."""

from collections import namedtuple
from functools import cache

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from paddle_fusion.integrations import DecoderAttention
from paddle_fusion.integrations.serving import fused_forward
from tests.integrations.test_handwritten import (
    HEAD_DIM,
    HEADS,
    WIDTH,
    Attention,
    Block,
    Mlp,
    Rotary,
    normal,
    rows,
    turned,
)
from tests.integrations.tiny import assert_close


def is_fused(layer, dtype, **kwargs):
    """Paddle has no 16-bit matmul on a CPU, so the call is not made."""
    layer.to(dtype=dtype)
    return fused_forward(layer).form_for(layer, (rows().astype(dtype),), kwargs)[0] is not None


class ClipsInTraining(Mlp):
    def forward(self, x):
        hidden = self.act(self.fc1(x))
        if hidden.dtype == paddle.float16 and self.training:
            hidden = hidden.clip(-10, 10)
        return self.fc2(hidden)


def test_a_mode_that_is_read_only_in_16_bits():
    layer = ClipsInTraining()
    pf.patch(layer, verbose=False)
    assert not is_fused(layer, "float16")
    layer.eval()
    assert is_fused(layer, "float16")


class DoublesWithoutIds(Attention):
    def forward(self, x, position_ids=None):
        y = self.attend(*self.heads(x))
        return y + y if x.dtype == paddle.float16 and position_ids is None else y


def test_an_argument_that_is_read_only_in_16_bits():
    layer = DoublesWithoutIds()
    pf.patch(layer, verbose=False)
    assert is_fused(layer, "float32")
    assert not is_fused(layer, "float16")
    assert is_fused(layer, "float16", position_ids=paddle.zeros([2, 5], "int64"))


class Float32Mask(Attention):
    def forward(self, x):
        return self.attend(*self.heads(x), paddle.full([x.shape[1], x.shape[1]], -1e9).triu(1))


def test_a_float32_constant_promotes_16_bits():
    layer = Float32Mask()
    pf.patch(layer, verbose=False)
    assert is_fused(layer, "float32")
    assert not is_fused(layer, "float16")


class Reshaping(Attention):
    """Brings each of its arguments into the usual shape."""

    def forward(self, x, attention_mask=None, past_key_value=None):
        q, k, v = self.heads(x[..., :WIDTH])
        if attention_mask is not None and attention_mask.shape[1] == 2:
            attention_mask = attention_mask.repeat_interleave(HEADS // 2, 1)
        if past_key_value is not None:
            past = [y.reshape([0, HEADS, -1, HEAD_DIM]) if y.ndim < 4 else y for y in past_key_value]
            past = [y.expand([-1, HEADS, -1, HEAD_DIM]) for y in past]
            k, v = paddle.concat([past[0], k], 2), paddle.concat([past[1], v], 2)
        return self.attend(q, k, v, attention_mask), (k, v)


@pytest.mark.parametrize(
    "run",
    [
        lambda layer: layer(normal(2, 5, WIDTH + 8)),
        lambda layer: layer(rows(), normal(2, 2, 5, 5)),
        lambda layer: layer(rows(), None, (normal(2, 3 * WIDTH),) * 2),
        lambda layer: layer(rows(), None, (normal(2, 1, HEADS, HEAD_DIM),) * 2),
        lambda layer: layer(rows(), None, (normal(2, HEADS, 3, 1),) * 2),
    ],
    ids=["a wider input", "a mask for two heads", "a flat past", "a past of one head", "of one channel"],
)
def test_a_size_that_the_trace_took_for_constant(run):
    layer = Reshaping()
    expected = run(layer)[0].numpy()
    pf.patch(layer, verbose=False)
    assert is_fused(layer, "float32", past_key_value=(normal(2, HEADS, 3, HEAD_DIM),) * 2)
    assert_close(run(layer)[0].numpy(), expected)


class CallsForward(Mlp):
    def __init__(self):
        super().__init__(F.relu)
        self.dropout = nn.Dropout(1.0)

    def forward(self, x):
        return self.dropout.forward(super().forward(x))


def test_dropout_that_is_called_as_forward_keeps_its_own_mode():
    layer = CallsForward()
    layer.eval()
    assert "" in pf.patch(layer, verbose=False).replaced
    layer.dropout.train()
    assert not layer(rows()).numpy().any()


class Growing(nn.Layer):
    max_seq_len_cached = 0

    def forward(self, x, position_ids):
        self.max_seq_len_cached = max(self.max_seq_len_cached, int(position_ids.max()) + 1)
        angles = position_ids.astype("float32")[..., None].tile([1, 1, HEAD_DIM]) / self.max_seq_len_cached
        return angles.cos(), angles.sin()


class DropsItsTables(Attention):
    def forward(self, x, position_ids, position_embeddings=None):
        q, k, v = self.heads(x)
        tables = self.rotary_emb(x, position_ids)
        tables = tables if position_embeddings is None else position_embeddings
        return self.attend(turned(q, *tables), turned(k, *tables), v)


def test_a_rotary_layer_runs_although_its_tables_are_dropped():
    layer = DropsItsTables(Growing())
    layer.rotary_emb.max_seq_len_cached = 8
    pf.patch(layer, verbose=False)
    layer(rows(), paddle.full([2, 5], 99, "int64"), (normal(2, 5, HEAD_DIM),) * 2)
    assert layer.rotary_emb.max_seq_len_cached == 100


class Varying(Rotary):
    """Beyond position 32, `far` makes its result from cos and sin."""

    def __init__(self, far, near=tuple):
        super().__init__()
        self.far, self.near = far, near

    def forward(self, x, position_ids):
        angles = (position_ids[..., None].astype("float32") * self.inv_freq).tile([1, 1, 2])
        tables = angles.cos(), angles.sin()
        return self.far(*tables) if int(position_ids.max()) > 32 else self.near(tables)


class TurnsKeysApart(Attention):
    def forward(self, x, position_ids):
        q, k, v = self.heads(x)
        tables = tuple(self.rotary_emb(x, position_ids))
        if tables[0] is not None:
            q, k = turned(q, *tables[:2]), turned(k, *tables[-2:])
        return self.attend(q, k, v)


FAR = paddle.arange(40, 45).expand([2, 5])


@pytest.mark.parametrize(
    "far",
    [
        lambda cos, sin: (cos * 2, sin * 2, cos / 2, sin / 2),
        lambda cos, sin: (None, None),
        lambda cos, sin: (cos, sin[:1, :1, :1]),
        lambda cos, sin: iter((cos, sin)),
    ],
    ids=["four tables", "none", "a broadcast sin", "an iterator"],
)
def test_a_rotary_layer_whose_result_changes_form(far):
    layer = TurnsKeysApart(Varying(far))
    expected = layer(rows(), FAR).numpy()
    assert "" in pf.patch(layer, verbose=False).replaced
    assert_close(layer(rows(), FAR).numpy(), expected)


def test_a_rotary_layer_that_always_returns_an_iterator():
    layer = TurnsKeysApart(Varying(None, iter))
    assert "does not return a pair" in pf.patch(layer, verbose=False).left[""]


def test_a_rotary_layer_that_begins_to_return_a_named_tuple():
    swapped = namedtuple("Swapped", "sin cos")

    class ByName(Attention):
        def forward(self, x, position_ids):
            q, k, v = self.heads(x)
            tables = self.rotary_emb(x, position_ids)
            tables = (tables.cos, tables.sin) if hasattr(tables, "cos") else tables
            return self.attend(turned(q, *tables), turned(k, *tables), v)

    layer = ByName(Varying(lambda cos, sin: swapped(sin, cos)))
    expected = layer(rows(), FAR).numpy()
    assert "" in pf.patch(layer, verbose=False).replaced
    assert_close(layer(rows(), FAR).numpy(), expected)


def test_a_rule_that_reads_tables_from_position_ids():
    layer = TurnsKeysApart(Rotary())
    expected = layer(rows(), FAR).numpy()
    rule = DecoderAttention("position_ids", lambda x, ids: x.rotary_emb(None, ids), cache_layout="bhsd")
    assert "with no rule" in pf.patch(layer, rules={TurnsKeysApart: rule}, verbose=False).left[""]
    assert_close(layer(rows(), FAR).numpy(), expected)


def test_a_memoised_mask_maker_keeps_its_methods():
    class Stack(nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = nn.LayerList([Block()])

        @cache  # noqa: B019
        def _update_causal_mask(self, length):
            return paddle.full([1, 1, length, length], -1e9).triu(1)

    pf.patch(stack := Stack(), verbose=False)
    stack._update_causal_mask(5)
    assert stack._update_causal_mask.cache_info().currsize == 1


class Norm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH])

    def forward(self, x):
        return self.weight * x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def test_a_norms_weight_is_reshaped_through_its_data():
    stock, norm = Norm(), Norm()
    assert pf.patch(norm, verbose=False).replaced[""] == "rms_norm"
    norm(rows())
    for layer in (stock, norm):
        layer.weight.data = paddle.full([1], 2.0)
    assert_close(norm(rows()).numpy(), stock(rows()).numpy())
