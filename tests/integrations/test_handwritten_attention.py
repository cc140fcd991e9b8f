"""Hand-written attention whose calls differ from a fused form's only in what probes do not vary."""

import copy
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from paddle_fusion.integrations.serving import fused_forward
from tests.integrations import test_handwritten
from tests.integrations.test_handwritten import HEAD_DIM, WIDTH, Mlp, Rotary, normal, positions, rows, turned
from tests.integrations.tiny import assert_close


class Attention(nn.Layer):
    def __init__(self, causal=False, trims=False, fill=-1e9):
        super().__init__()
        self.fill = fill
        self.head_dim, self.layer_idx, self.causal, self.trims = HEAD_DIM, 0, causal, trims
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, attention_mask=None, past_key_value=None):
        return self.attend(x, attention_mask, past_key_value, None)

    def attend(self, x, mask, cache, tables):
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (f(x).reshape([0, 0, -1, HEAD_DIM]).transpose([0, 2, 1, 3]) for f in projections)
        if tables is not None:
            q, k = turned(q, *tables), turned(k, *tables)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        if self.trims and mask is not None:
            k, v = k[:, :, : mask.shape[-1]], v[:, :, : mask.shape[-1]]
        scores = q @ k.transpose([0, 1, 3, 2]) * HEAD_DIM**-0.5
        if self.causal:
            hidden = paddle.full([q.shape[2], k.shape[2]], self.fill, "float32")
            scores = scores + paddle.triu(hidden, k.shape[2] - q.shape[2] + 1)
        weights = F.softmax(scores if mask is None else scores + mask).astype(v.dtype)
        return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2))


class TwoBases(nn.Layer):
    def forward(self, x, position_ids=None, local_ids=None):
        ids, base = (local_ids, 1e2) if position_ids is None else (position_ids, 1e6)
        angles = (ids.astype("float32")[..., None] * base ** -paddle.linspace(0, 1, 4)).tile([1, 1, 2])
        return angles.cos(), angles.sin()


class Local(Attention):
    def __init__(self):
        super().__init__()
        self.rotary_emb = TwoBases()

    def forward(self, x, position_ids):
        return self.attend(x, None, None, self.rotary_emb(x, local_ids=position_ids))


class Preallocated:
    def update(self, k, v, layer_idx):
        return [paddle.concat([x, paddle.zeros([2, 4, 9, HEAD_DIM])], 2) for x in (k, v)]


class Window:
    def update(self, k, v, layer_idx):
        return k[:, :, -3:], v[:, :, -3:]


class PooledKeys:
    def update(self, k, v, layer_idx):
        return k.mean(1, keepdim=True), v


def padded_in_float64():
    mask = np.zeros([2, 1, 5, 5])
    mask[1, :, :2] = np.finfo("float64").min
    return paddle.to_tensor(mask)


CALLS = {
    "keys cut to the mask": lambda: (
        Attention(trims=True),
        (normal(2, 1, WIDTH), paddle.zeros([2, 1, 1, 1]), Preallocated()),
    ),
    "positions by another keyword": lambda: (Local(), (rows(), positions())),
    "one head of keys": lambda: (Attention(), (rows(), None, PooledKeys())),
    "a causal mask that large scores overcome": lambda: (Attention(causal=True, fill=-1e4), (rows() * 100,)),
    "a mask that outweighs the causal one": lambda: (
        Attention(causal=True),
        (rows(), paddle.full([2, 1, 5, 5], 2e9).triu(1)),
    ),
    "a float64 mask": lambda: (Attention(), (rows(), padded_in_float64())),
}


@pytest.mark.parametrize("name", CALLS)
def test_patching_changes_no_answer(name):
    stock, arguments = CALLS[name]()
    layer = copy.deepcopy(stock)
    pf.patch(layer, verbose=False)
    assert_close(layer(*arguments).numpy(), stock(*arguments).numpy())


class WideCache(Attention):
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

    layer = Attention()
    expected = layer(rows(), None, SimpleNamespace(update=lambda k, v, _: update(k.contiguous(), v, 0)))
    assert "attention" in pf.patch(layer, verbose=False).replaced[""]
    with paddle.set_grad_enabled(with_gradient):
        assert_close(layer(rows(), None, SimpleNamespace(update=update)).numpy(), expected.numpy())


def test_fewer_keys_than_causal_queries_is_an_error():
    layer = Attention(causal=True)
    assert "attention" in pf.patch(layer, verbose=False).replaced[""]
    with pytest.raises(ValueError, match="gave 3 keys for 5"):
        layer(rows(), None, Window())


def test_a_larger_batch_from_the_cache_is_an_error():
    layer, beams = Attention(), SimpleNamespace(update=lambda k, v, _: [x.tile([3, 1, 1, 1]) for x in (k, v)])
    assert "attention" in pf.patch(layer, verbose=False).replaced[""]
    with pytest.raises(ValueError, match="gave a batch of 3"):
        layer(rows()[:1], None, beams)


class Grouped(Attention):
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


@pytest.mark.parametrize("name", ["head_dim", "num_heads"])
@pytest.mark.parametrize("array", [np.array, paddle.to_tensor])
def test_an_array_of_sizes_does_not_stop_patch(name, array):
    layer = Attention()
    del layer.head_dim
    setattr(layer, name, array([8, 8]))
    expected = layer(rows()).numpy()
    assert pf.patch(layer, verbose=False)
    assert_close(layer(rows()).numpy(), expected)


class OptionalTables(Attention):
    def forward(self, x, position_embeddings=None):
        cos, sin = (None, None) if position_embeddings is None else position_embeddings
        return self.attend(x, None, None, None if cos is None else (cos, sin))


class TablesApart(Attention):
    def forward(self, x, cos=None, sin=None):
        if cos is None and sin is not None:
            return x
        return self.attend(x, None, None, None if cos is None else (cos, sin))


class TablesTwice(Attention):
    def forward(self, x, cos=None, sin=None, position_embeddings=None):
        return self.attend(x, None, None, None if cos is None else (cos, sin))


@pytest.mark.parametrize(
    ("cls", "run"),
    [
        (OptionalTables, lambda layer: layer(rows(), (None, None))),
        (TablesApart, lambda layer: layer(rows(), sin=normal(2, 5, HEAD_DIM))),
        (TablesTwice, lambda layer: layer(rows(), position_embeddings=[normal(2, 5, HEAD_DIM)] * 2)),
        (Attention, lambda layer: layer(rows()[:, :1], normal(2, 1, 3, 1))),
    ],
    ids=["a pair of None", "sin alone", "unused tables", "more mask rows than queries"],
)
def test_an_odd_call_is_not_taken_for_a_verified_one(cls, run):
    layer = cls()
    expected = run(layer).numpy()
    pf.patch(layer, verbose=False)
    assert_close(run(layer).numpy(), expected)


class NoneMeansYes(Attention):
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


def test_a_layer_in_training_mode_compiles_with_no_gradient():
    model = nn.Sequential(Mlp())
    expected = model(rows()).numpy()
    assert pf.patch(model, verbose=False)
    with paddle.no_grad():
        assert_close(paddle.jit.to_static(model, full_graph=True)(rows()).numpy(), expected)


class Remembering(nn.Layer):
    """Its base grows with the longest position so far, and its settings are in an object of their own."""

    def __init__(self, state):
        super().__init__()
        self.state = state

    def forward(self, x, position_ids):
        self.state.longest = max(self.state.longest, int(position_ids.max()))
        frequencies = (10.0 * self.state.longest) ** -paddle.linspace(0, 1, self.state.pairs)
        angles = (position_ids.astype("float32")[..., None] * frequencies).tile([1, 1, 2])
        return angles.cos(), angles.sin()


class PartlyTurning(Attention):
    def __init__(self):
        super().__init__()
        self.rotary_emb = Remembering(SimpleNamespace(longest=1, pairs=HEAD_DIM // 2))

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
    assert layer.rotary_emb.state.longest == 1
    layer.rotary_emb.state.pairs = stock.rotary_emb.state.pairs = pairs
    assert_close(layer(rows(), positions()).numpy(), stock(rows(), positions()).numpy())


SEEN = []


def remember(ids):
    SEEN.append(ids)


class UsesAGlobal(Rotary):
    def forward(self, x, position_ids):
        SEEN.append(position_ids)
        return super().forward(x.dtype, position_ids)


class UsesAHelper(Rotary):
    def forward(self, x, position_ids):
        remember(position_ids)
        return super().forward(x.dtype, position_ids)


class UsesItsClass(Rotary):
    seen = SEEN

    def forward(self, x, position_ids):
        self.seen.append(position_ids)
        return super().forward(x.dtype, position_ids)


class UsesADefault(Rotary):
    def forward(self, x, position_ids, seen=SEEN):
        seen.append(position_ids)
        return super().forward(x.dtype, position_ids)


@pytest.mark.parametrize("rotary", [UsesAGlobal, UsesAHelper, UsesItsClass, UsesADefault])
def test_patching_does_not_run_a_rotary_layer_that_shares_state(rotary):
    layer = PartlyTurning()
    layer.rotary_emb = rotary()
    assert "uses a list from outside itself" in pf.patch(layer, verbose=False).left[""]
    assert SEEN == []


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


@pytest.mark.parametrize("cls", [nn.Linear, nn.Layer])
def test_a_replaced_call_of_linear_is_not_skipped(cls, monkeypatch):
    stock = Mlp()
    layer = copy.deepcopy(stock)
    assert pf.patch(layer, verbose=False)
    monkeypatch.setattr(cls, "__call__", lambda self, x: 2 * self.forward(x), raising=False)
    assert_close(layer(rows()).numpy(), stock(rows()).numpy())


def test_a_batch_that_is_flattened_beside_unused_offsets():
    class Flattening(test_handwritten.Attention):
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


class EitherWay(Rotary):
    def forward(self, x, position_ids=None, seq_len=None):
        length = seq_len or int(position_ids.max()) + 1
        return tuple(table[0] for table in super().forward(None, paddle.arange(length)[None] / length))


def test_a_rotary_layer_gets_the_arguments_that_the_forward_gives_it():
    class ByPositions(test_handwritten.Attention):
        def forward(self, x, position_ids):
            q, k, v = self.heads(x)
            cos, sin = (table[position_ids] for table in self.rotary_emb(v, position_ids))
            return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)

    layer, packed = ByPositions(EitherWay()), positions() % 3
    expected = layer(rows(), packed).numpy()
    pf.patch(layer, verbose=False)
    assert_close(layer(rows(), packed).numpy(), expected)


@paddle.no_grad()
def test_a_block_gives_its_attention_other_positions():
    class BySegment(test_handwritten.Block):
        def forward(self, x, position_ids, token_type_ids):
            x = x + self.attn(self.norm1(x), token_type_ids)
            return x + self.mlp(self.norm2(x))

    block, arguments = BySegment(), (rows(), positions(), positions() // 3)
    block.attn = test_handwritten.PartlyTurned(Rotary())
    expected = block(*arguments).numpy()
    assert "attn" in pf.patch(block, verbose=False).replaced
    assert_close(block(*arguments).numpy(), expected)


def test_a_rotary_layer_that_writes_to_its_config():
    class Rescaling(Rotary):
        def forward(self, x, position_ids):
            self.config.scale = int(position_ids.max())
            return super().forward(None, position_ids)

    class Scaled(test_handwritten.PartlyTurned):
        def turn(self, x, cos, sin):
            return super().turn(x * self.config.scale, cos, sin)

    layer = Scaled(Rescaling())
    layer.config = layer.rotary_emb.config = SimpleNamespace(scale=1)
    assert "may share" in pf.patch(layer, verbose=False).left[""]


@paddle.no_grad()
def test_a_block_that_drops_its_mask_in_16_bits():
    class Flash(test_handwritten.Block):
        def forward(self, x, attention_mask=None):
            x = x + self.attn(self.norm1(x), attention_mask if x.dtype == paddle.float32 else None)[0]
            return x + self.mlp(self.norm2(x))

    block = Flash()
    assert "" in pf.patch(block, verbose=False).replaced
    for dtype in ("float32", "float16"):
        block.to(dtype=dtype)
        arguments = rows().astype(dtype), normal(2, 1, 5, 5).astype(dtype)
        form, _ = fused_forward(block).form_for(block, arguments, {})
        assert (form is not None) == (dtype == "float32")
