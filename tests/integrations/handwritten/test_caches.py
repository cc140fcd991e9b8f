"""Hand-written KV caches, as objects and as pairs."""

import copy
from types import SimpleNamespace

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations.handwritten.layers import (
    HEAD_DIM,
    HEADS,
    WIDTH,
    Attention,
    CachingAttention,
    assert_same_call,
    is_fused,
    normal,
    rows,
    same_when_patched,
)
from tests.integrations.tiny import assert_close


@same_when_patched
def test_a_cache_object_stores_float16():
    class HalfCache:
        def update(self, k, v, layer_idx):
            return k.astype("float16"), v.astype("float16")

    class Casting(Attention):
        def forward(self, x, past_key_value=None):
            q, k, v = self.heads(x)
            if past_key_value is not None:
                k, v = past_key_value.update(k, v, self.layer_idx)
            return self.attend(q, k.astype(q.dtype), v.astype(q.dtype))

    return Casting(), lambda model: model(rows(), HalfCache())


@same_when_patched
def test_a_pair_is_returned_beside_a_cache_object():
    class Passing:
        def update(self, k, v, layer_idx):
            return k, v

    class Returning(Attention):
        def forward(self, x, past_key_value=None):
            q, k, v = self.heads(x)
            if past_key_value is not None:
                k, v = past_key_value.update(k, v, self.layer_idx)
            return self.attend(q, k, v), (k, v)

    return Returning(), lambda model: model(rows(), Passing())[1][0]


@same_when_patched
def test_a_past_is_of_a_class_that_is_not_extended():
    static = nn.MultiHeadAttention.StaticCache

    class Crossing(Attention):
        def forward(self, x, cache=None):
            q, k, v = self.heads(x)
            if isinstance(cache, static):
                k, v = cache.k, cache.v
            elif cache is not None:
                k, v = paddle.concat([cache[0], k], 2), paddle.concat([cache[1], v], 2)
            return self.attend(q, k, v), (k, v)

    past = static(*(normal(2, HEADS, 4, HEAD_DIM, seed=seed) for seed in (1, 2)))
    return Crossing(), lambda model: model(rows(), past)[0]


class Window:
    def update(self, k, v, layer_idx):
        return k[:, :, -3:], v[:, :, -3:]


class WideCache(CachingAttention):
    def forward(self, x, past_key_value=None):
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (
            f(x).astype("float32").reshape([0, 0, -1, HEAD_DIM]).transpose([0, 2, 1, 3]) for f in projections
        )
        if past_key_value is not None:
            k, v = past_key_value.update(k, v, self.layer_idx)
        weights = F.softmax(q @ k.transpose([0, 1, 3, 2]) * HEAD_DIM**-0.5)
        return self.o_proj((weights @ v).astype(x.dtype).transpose([0, 2, 1, 3]).flatten(2))


def test_a_cache_that_is_wider_than_the_input_stays_so():
    layer, dtypes = WideCache(), []
    layer.to(dtype="bfloat16")
    pf.patch(layer, "bfloat16", verbose=False)  # Paddle has no bfloat16 matmul on this device
    cache = SimpleNamespace(update=lambda k, v, _: dtypes.extend([k.dtype, v.dtype]) or (k, v))
    with paddle.no_grad():
        layer(rows().astype("bfloat16"), cache)
    assert dtypes == [paddle.float32] * 2


@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_cache_object_may_write_to_the_keys_by_index(with_gradient):
    def update(k, v, _):
        k[:, [0]] = 0.0
        return k, v

    layer = CachingAttention()
    expected = layer(rows(), None, SimpleNamespace(update=lambda k, v, _: update(k.contiguous(), v, 0)))
    assert "attention" in pf.patch(layer, verbose=False).replaced[""]
    with paddle.set_grad_enabled(with_gradient):
        assert_close(layer(rows(), None, SimpleNamespace(update=update)).numpy(), expected.numpy())


def test_fewer_keys_than_causal_queries_is_an_error():
    layer = CachingAttention(causal=True)
    assert "attention" in pf.patch(layer, verbose=False).replaced[""]
    with pytest.raises(ValueError, match="gave 3 keys for 5"):
        layer(rows(), None, Window())


def test_a_larger_batch_from_the_cache_is_an_error():
    layer, beams = (
        CachingAttention(),
        SimpleNamespace(update=lambda k, v, _: [x.tile([3, 1, 1, 1]) for x in (k, v)]),
    )
    assert "attention" in pf.patch(layer, verbose=False).replaced[""]
    with pytest.raises(ValueError, match="gave a batch of 3"):
        layer(rows()[:1], None, beams)


class Grouped(CachingAttention):
    """Repeating the heads gives backward a copy of the keys and values."""

    def __init__(self, take=lambda cache, k, v, index: cache.update(k, v, index)):
        super().__init__()
        self.k_proj, self.v_proj, self.take = nn.Linear(WIDTH, WIDTH // 2), nn.Linear(WIDTH, WIDTH // 2), take

    def forward(self, x, past_key_value=None):
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (f(x).reshape([0, 0, -1, HEAD_DIM]).transpose([0, 2, 1, 3]) for f in projections)
        if past_key_value is not None:
            k, v = self.take(past_key_value, k, v, self.layer_idx)
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        weights = F.softmax(q @ k.transpose([0, 1, 3, 2]) * HEAD_DIM**-0.5)
        return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2))


@pytest.mark.parametrize("write", [lambda x: x.set_value(x * 3), lambda x: x.copy_(x * 3, True)])
def test_a_write_to_the_cache_before_backward_leaves_the_gradient(write):
    def gradient(layer):
        kept = []
        cache = SimpleNamespace(update=lambda k, v, _: kept.extend([k.clone(), v.clone()]) or kept)
        loss = layer(rows(), cache).square().sum()
        with paddle.no_grad():
            write(kept[0]), write(kept[1])
        loss.backward()
        return layer.q_proj.weight.grad.numpy()

    stock = Grouped()
    layer = copy.deepcopy(stock)
    assert "attention" in pf.patch(layer, verbose=False).replaced[""]
    assert_close(gradient(layer), gradient(stock))


def starred(cache, k, v, index):
    k, v, *_ = cache.update(k, v, index)
    return k, v


def sliced(cache, k, v, index):
    return cache.update(k, v, index)[:2]


def if_any(cache, k, v, index):
    pair = cache.update(k, v, index)
    return (k, v) if pair is None else pair


@pytest.mark.parametrize("take", [starred, sliced, if_any])
def test_a_cache_may_return_something_other_than_a_pair(take):
    layer = Grouped(take)
    cache = SimpleNamespace(update=lambda k, v, _: None if take is if_any else (k, v, k.shape[2]))
    expected = layer(rows(), cache).numpy()
    pf.patch(layer, verbose=False)
    assert_close(layer(rows(), cache).numpy(), expected)


class Preallocated:
    def update(self, k, v, layer_idx):
        return [paddle.concat([x, paddle.zeros([2, 4, 9, HEAD_DIM])], 2) for x in (k, v)]


def test_keys_that_are_cut_to_the_mask():
    x, mask = normal(2, 1, WIDTH), paddle.zeros([2, 1, 1, 1])
    assert_same_call(CachingAttention(trims=True), x, mask, Preallocated())


class PooledKeys:
    def update(self, k, v, layer_idx):
        return k.mean(1, keepdim=True), v


def test_a_cache_that_gives_one_head_of_keys():
    assert_same_call(CachingAttention(), rows(), None, PooledKeys())


class AlignedWithTheFirstKey(Attention):
    """As a prefill into a preallocated cache needs, unless it is given `cache_position`."""

    def forward(self, x, past_key_value=None, cache_position=None):
        q, k, v = self.heads(x)
        if past_key_value is not None:
            k, v = past_key_value.update(k, v, self.layer_idx)
        queries, keys = q.shape[2], k.shape[2]
        diagonal = 1 if cache_position is None else keys - queries + 1
        return self.attend(q, k, v, paddle.full([queries, keys], -1e9).triu(diagonal))


def test_a_causal_mask_whose_alignment_depends_on_an_argument():
    layer = AlignedWithTheFirstKey()
    assert_same_call(layer, rows(), Preallocated())
    pf.patch(layer, verbose=False)
    assert is_fused(layer, "float32", past_key_value=Preallocated(), cache_position=paddle.arange(5))


def test_row_indices_that_the_forward_ignores():
    class Ignoring(AlignedWithTheFirstKey):
        def forward(self, x, past_key_value=None, attn_mask_startend_row_indices=None):
            return super().forward(x, past_key_value)

    assert_same_call(Ignoring(), rows(), Preallocated(), paddle.full([2, 1, 5, 1], 5, "int32"))


@pytest.mark.parametrize("mixes", ["with a past", "without use_cache"])
@paddle.no_grad()
def test_one_kind_of_call_attends_across_the_batch(mixes):
    def pooled(x):
        batch, heads, length, size = x.shape
        return x.transpose([1, 0, 2, 3]).reshape([1, heads, batch * length, size]).expand([batch, -1, -1, -1])

    class Pooling(Attention):
        def forward(self, x, past_key_value=None, use_cache=False):
            q, k, v = self.heads(x)
            if past_key_value is not None:
                k = paddle.concat([past_key_value[0], k], 2)
                v = paddle.concat([past_key_value[1], v], 2)
            is_plain = past_key_value is None if mixes == "with a past" else use_cache
            if is_plain or (mixes != "with a past" and past_key_value is not None):
                return self.attend(q, k, v), (k, v)
            return self.attend(q, pooled(k), pooled(v)), (k, v)

    stock = Pooling()
    past = stock(rows(), use_cache=True)[1] if mixes == "with a past" else None
    pf.patch(layer := copy.deepcopy(stock), verbose=False)
    assert_close(layer(rows()[:, :1], past)[0].numpy(), stock(rows()[:, :1], past)[0].numpy())


@same_when_patched
def test_a_cache_object_is_a_dict():
    class Entries(dict):
        def update(self, k, v, layer_idx):
            self[layer_idx] = k, v
            return k, v

    return CachingAttention(), lambda model: model(rows(), None, Entries({1: None, "seen": 0}))


def test_a_cache_that_changes_a_setting_is_refused():
    class Rescaling:
        def update(self, k, v, layer_idx):
            layer.fill = -2e9
            return k, v

    layer = CachingAttention(causal=True)
    assert "" in pf.patch(layer, verbose=False).replaced
    with pytest.raises(RuntimeError, match="changed a setting"):
        layer(rows(), None, Rescaling())


def test_a_cache_that_gives_other_heads_is_refused():
    layer = CachingAttention()
    assert "" in pf.patch(layer, verbose=False).replaced
    with pytest.raises(ValueError, match="gave 2 heads"):
        layer(rows(), None, SimpleNamespace(update=lambda k, v, _: (k[:, :2], v[:, :2])))
