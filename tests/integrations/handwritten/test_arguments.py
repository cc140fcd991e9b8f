"""Hand-written attention and blocks with unusual signatures, defaults, calls or results."""

from functools import wraps

import paddle
import paddle.nn.functional as F
import pytest

import paddle_fusion as pf
from tests.integrations.handwritten.layers import (
    HEAD_DIM,
    HEADS,
    WIDTH,
    Attention,
    Block,
    CachingAttention,
    Mlp,
    PartlyTurned,
    Rotary,
    is_fused,
    normal,
    positions,
    rows,
    same_when_patched,
)
from tests.integrations.tiny import assert_close


@same_when_patched
def test_a_default_of_the_attention_reaches_it_through_kwargs():
    return Block(), lambda model: model(rows())[1][0]


@same_when_patched
def test_a_decorator_has_another_default():
    class Forgetful(Attention):
        def forward(self, x, use_cache=False):
            return super().forward(x, use_cache=use_cache)

    class Caching(Forgetful):
        @wraps(Forgetful.forward)
        def forward(self, x, use_cache=True):
            return super().forward(x, use_cache)

    return Caching(), lambda model: model(rows())[1][0]


@same_when_patched
def test_a_decorator_drops_a_default():
    class Forgetful(Attention):
        @wraps(Attention.forward)
        def forward(self, x, **kwargs):
            return super().forward(x, kwargs.get("attention_mask"), kwargs.get("use_cache"))

    return Forgetful(), lambda model: paddle.to_tensor([float(model(rows())[1] is None)])


@pytest.mark.parametrize("casts", [True, False])
def test_attention_computes_its_weights_only_for_a_block_that_uses_them(casts):
    class Weighing(Attention):
        def forward(self, x):
            q, k, v = self.heads(x)
            weights = F.softmax(paddle.matmul(q, k, transpose_y=True) * self.head_dim**-0.5, -1)
            return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2)), weights

    class Casting(Block):
        def forward(self, x, output_attentions=False):
            attended, weights = self.attn(self.norm1(x))
            weights = weights.astype("float32") if casts else weights
            x = x + attended
            x = x + self.mlp(self.norm2(x))
            return (x, weights) if output_attentions else x

    block = Casting()
    block.attn = Weighing()
    expected = block(rows()).numpy()
    assert "" in pf.patch(block, verbose=False).replaced
    with pf.record_backends() as served:
        assert_close(block(rows()).numpy(), expected)
    assert any("attention" in name for name, _ in served) != casts


class OptionalTables(CachingAttention):
    def forward(self, x, position_embeddings=None):
        cos, sin = (None, None) if position_embeddings is None else position_embeddings
        return self.attend(x, None, None, None if cos is None else (cos, sin))


class TablesApart(CachingAttention):
    def forward(self, x, cos=None, sin=None):
        if cos is None and sin is not None:
            return x
        return self.attend(x, None, None, None if cos is None else (cos, sin))


class TablesTwice(CachingAttention):
    def forward(self, x, cos=None, sin=None, position_embeddings=None):
        return self.attend(x, None, None, None if cos is None else (cos, sin))


@pytest.mark.parametrize(
    ("cls", "run"),
    [
        (OptionalTables, lambda layer: layer(rows(), (None, None))),
        (TablesApart, lambda layer: layer(rows(), sin=normal(2, 5, HEAD_DIM))),
        (TablesTwice, lambda layer: layer(rows(), position_embeddings=[normal(2, 5, HEAD_DIM)] * 2)),
        (CachingAttention, lambda layer: layer(rows()[:, :1], normal(2, 1, 3, 1))),
    ],
    ids=["a pair of None", "sin alone", "unused tables", "more mask rows than queries"],
)
def test_an_odd_call_is_not_taken_for_a_verified_one(cls, run):
    layer = cls()
    expected = run(layer).numpy()
    pf.patch(layer, verbose=False)
    assert_close(run(layer).numpy(), expected)


class NoneMeansYes(CachingAttention):
    def result(self, x, use_cache=False):
        y = self.attend(x, None, None, None)
        return (y, None) if use_cache is None or use_cache else y

    def forward(self, x, **kwargs):
        return self.result(x, kwargs.get("use_cache", False))


class HandsItOn(NoneMeansYes):
    def forward(self, x, **kwargs):
        return self.with_rest(x, **kwargs)

    def with_rest(self, x, use_cache=False, **kwargs):
        return self.result(x, use_cache)


@pytest.mark.parametrize("cls", [NoneMeansYes, HandsItOn])
def test_an_absent_keyword_is_not_taken_for_none(cls):
    layer = cls()
    assert "attention" in pf.patch(layer, verbose=False).replaced[""]
    assert isinstance(layer(rows()), paddle.Tensor)
    assert isinstance(layer(rows(), use_cache=None), tuple)


def test_a_batch_that_is_flattened_beside_unused_offsets():
    class Flattening(Attention):
        def forward(self, x, cu_seqlens=None):
            q, k, v = (
                p(x).reshape([1, -1, 4, 8]).swapaxes(1, 2) for p in (self.q_proj, self.k_proj, self.v_proj)
            )
            mixed = F.softmax(q @ k.swapaxes(2, 3) * 8**-0.5) @ v
            return self.o_proj(mixed.swapaxes(1, 2).reshape(x.shape))

    layer, offsets = Flattening(), paddle.to_tensor([0, 10], "int32")
    expected = layer(rows(), offsets).numpy()
    assert "" in pf.patch(layer, verbose=False).replaced
    assert_close(layer(rows(), offsets).numpy(), expected)


@paddle.no_grad()
def test_a_block_gives_its_attention_other_positions():
    class BySegment(Block):
        def forward(self, x, position_ids, token_type_ids):
            x = x + self.attn(self.norm1(x), token_type_ids)
            return x + self.mlp(self.norm2(x))

    block, arguments = BySegment(), (rows(), positions(), positions() // 3)
    block.attn = PartlyTurned(Rotary())
    expected = block(*arguments).numpy()
    assert "attn" in pf.patch(block, verbose=False).replaced
    assert_close(block(*arguments).numpy(), expected)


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


def copied(**kwargs):
    return dict(**kwargs).get("use_cache", True)


def subscripted(**kwargs):
    try:
        return kwargs["use_cache"]
    except KeyError:
        return True


def required(**kwargs):
    try:
        return (lambda use_cache, **_: use_cache)(**kwargs)
    except TypeError:
        return True


@pytest.mark.parametrize("uses_cache", [copied, subscripted, required])
def test_an_absent_keyword_counts_as_true(uses_cache):
    class Defaulting(Attention):
        def forward(self, x, **kwargs):
            q, k, v = self.heads(x)
            return self.attend(q, k, v), (k, v) if uses_cache(**kwargs) else None

    pf.patch(layer := Defaulting(), verbose=False)
    assert len(layer(rows())[1]) == 2


@paddle.no_grad()
def test_a_default_of_the_attention_reaches_its_cache():
    class Positioned(Attention):
        def forward(self, x, past_key_value=None, cache_position=0):
            q, k, v = self.heads(x)
            if past_key_value is not None:
                k, v = past_key_value.update(k, v, self.layer_idx, {"cache_position": cache_position})
            return self.attend(q, k, v)

    class Holding(Block):
        def forward(self, x, past_key_value=None):
            x = x + self.attn(self.norm1(x), past_key_value)
            return x + self.mlp(self.norm2(x))

    class Cache:
        def update(self, k, v, index, extras):
            self.extras = extras
            return k, v

    block, cache = Holding(), Cache()
    block.attn = Positioned()
    assert "attn" in pf.patch(block, verbose=False).replaced
    block(rows(), cache)
    assert cache.extras == {"cache_position": 0}


@pytest.mark.parametrize(
    "forward", [property(lambda _: F.relu), paddle._C_ops.relu], ids=["property", "native"]
)
def test_a_forward_without_a_signature(forward):
    layer = Mlp(type("Activation", (paddle.nn.Layer,), {"forward": forward})())
    expected = layer(rows()).numpy()
    assert set(pf.patch(layer, verbose=False).replaced) == {"fc1", "fc2"}
    assert_close(layer(rows()).numpy(), expected)
