"""Hand-written rotary layers that keep state."""

import copy
from types import SimpleNamespace

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations.handwritten.layers import (
    HEAD_DIM,
    WIDTH,
    Attention,
    CachingAttention,
    Mlp,
    Rotary,
    normal,
    positions,
    rows,
    turned,
)
from tests.integrations.tiny import assert_close


class Remembering(nn.Layer):
    """Its base grows with the longest position so far, and its settings are in an object of their own."""

    def __init__(self, state):
        super().__init__()
        self.state, self.longest = state, 1

    def forward(self, x, position_ids):
        self.longest = max(self.longest, int(position_ids.max()))
        frequencies = (10.0 * self.longest) ** -paddle.linspace(0, 1, self.state.pairs)
        angles = (position_ids.astype("float32")[..., None] * frequencies).tile([1, 1, 2])
        return angles.cos(), angles.sin()


class PartlyTurning(CachingAttention):
    def __init__(self):
        super().__init__()
        self.rotary_emb = Remembering(SimpleNamespace(pairs=HEAD_DIM // 2))

    def forward(self, x, position_ids):
        cos, sin = self.rotary_emb(x, position_ids)
        projections, width = (self.q_proj, self.k_proj, self.v_proj), cos.shape[-1]
        q, k, v = (f(x).reshape([0, 0, -1, HEAD_DIM]).transpose([0, 2, 1, 3]) for f in projections)
        if width < HEAD_DIM:
            q, k = (paddle.concat([turned(y[..., :width], cos, sin), y[..., width:]], -1) for y in (q, k))
        else:
            q, k = turned(q, cos, sin), turned(k, cos, sin)
        weights = F.softmax(q @ k.transpose([0, 1, 3, 2]) * HEAD_DIM**-0.5)
        return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2))


@pytest.mark.parametrize("pairs", [HEAD_DIM // 2, HEAD_DIM // 4])
def test_a_rotary_layer_keeps_its_state_and_may_narrow_its_tables(pairs):
    stock = PartlyTurning()
    layer = copy.deepcopy(stock)
    assert "attention" in pf.patch(layer, verbose=False).replaced[""]
    assert layer.rotary_emb.longest == 1
    layer.rotary_emb.state.pairs = stock.rotary_emb.state.pairs = pairs
    assert_close(layer(rows(), positions()).numpy(), stock(rows(), positions()).numpy())


class OneRowAtZero(Rotary):
    cached_calls = 0

    def forward(self, x, position_ids):
        self.cached_calls += 1
        ids = position_ids if position_ids.max() > 0 else position_ids[:, :1]
        return super().forward(x.dtype, ids + self.cached_calls)


class TurningBlock(nn.Layer):
    def __init__(self, attention):
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = (
            nn.LayerNorm(WIDTH),
            attention,
            nn.LayerNorm(WIDTH),
            Mlp(),
        )

    def forward(self, x, position_ids):
        x = x + self.attn(self.norm1(x), position_ids)
        return x + self.mlp(self.norm2(x))


@pytest.mark.parametrize("in_block", [False, True])
def test_a_rotary_layer_that_gives_one_row_for_all_tokens_runs_once(in_block):
    attention = PartlyTurning()
    attention.rotary_emb = OneRowAtZero()
    stock = TurningBlock(attention) if in_block else attention
    layer, zeros = copy.deepcopy(stock), positions() * 0
    replaced = pf.patch(layer, verbose=False).replaced
    assert "" in replaced and "attention" in replaced["attn" if in_block else ""]
    with paddle.no_grad():
        assert_close(layer(rows(), zeros).numpy(), stock(rows(), zeros).numpy())
    assert (layer.attn if in_block else layer).rotary_emb.cached_calls == 1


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


@paddle.no_grad()
def test_a_block_runs_a_rotary_layer_of_its_own():
    class Counting(TurningBlock):
        def forward(self, x, position_ids):
            self.rotary_emb(x, position_ids)
            return super().forward(x, position_ids)

    block = Counting(PartlyTurning())
    block.rotary_emb = OneRowAtZero()
    assert "attn" in pf.patch(block, verbose=False).replaced
    block(rows(), positions())
    assert block.rotary_emb.cached_calls == 1


@pytest.mark.parametrize("route", ["dict", "lambda", "method"])
def test_a_rotary_layer_that_is_reached_through_a_saved_method_runs_once_for_each_call(route):
    class Widening(OneRowAtZero):
        def forward(self, x, position_ids):
            tables = super().forward(x, position_ids)
            return [y.astype("float64" if position_ids.max() > 50 else "float32") for y in tables]

    class Dispatching(Attention):
        def __init__(self):
            super().__init__(Widening())
            self.routes = {"eager": self.eager}
            self.route = {"lambda": lambda *args: self.eager(*args), "method": self.eager}.get(route)

        def eager(self, x, position_ids):
            q, k, v = self.heads(x)
            tables = [y.astype(x.dtype) for y in self.rotary_emb(x, position_ids)]
            return self.attend(turned(q, *tables), turned(k, *tables), v)

        def forward(self, x, position_ids):
            return (self.routes["eager"] if self.route is None else self.route)(x, position_ids)

    pf.patch(layer := Dispatching(), verbose=False)
    layer(rows(), positions() * 20)
    assert layer.rotary_emb.cached_calls == 1
