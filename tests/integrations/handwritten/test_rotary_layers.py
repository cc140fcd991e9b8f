"""Hand-written attention that calls its own rotary layer: its arguments and its results."""

import copy
from collections import namedtuple
from functools import wraps
from types import SimpleNamespace

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from paddle_fusion.integrations import DecoderAttention
from paddle_fusion.integrations.verify.probes import GrowingCache
from tests.integrations.handwritten.layers import (
    HEAD_DIM,
    WIDTH,
    Attention,
    CachingAttention,
    Mlp,
    PartlyTurned,
    Rotary,
    assert_same_call,
    normal,
    positions,
    rows,
    same_when_patched,
    turned,
)
from tests.integrations.tiny import assert_close


class TurnedInPairs(PartlyTurned):
    def turn(self, x, cos, sin):
        cos, sin = (t[..., : HEAD_DIM // 2].repeat_interleave(2, -1).unsqueeze(1) for t in (cos, sin))
        return x * cos + paddle.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


class Indexing(Attention):
    def forward(self, x, position_ids):
        q, k, v = self.heads(x)
        cos, sin = self.rotary_emb(v, seq_len=k.shape[2])
        cos, sin = cos[position_ids], sin[position_ids]
        return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)


@same_when_patched
def test_a_negative_position_counts_from_the_end_of_the_table():
    class Table(nn.Layer):
        def __init__(self):
            super().__init__()
            self.cos, self.sin = (x[0] for x in Rotary()(None, paddle.arange(64)[None]))

        def forward(self, x, seq_len):
            return self.cos[:seq_len], self.sin[:seq_len]

    return Indexing(Table()), lambda model: model(rows(), positions() - 1)


@same_when_patched
def test_layers_of_one_class_turn_different_widths():
    layers = nn.LayerList([PartlyTurned(Rotary(dim)) for dim in (HEAD_DIM // 2, HEAD_DIM)])
    return layers, lambda model: paddle.stack([layer(rows(), positions()) for layer in model])


@same_when_patched
def test_frequencies_are_loaded_after_patching():
    def run(model):
        model.rotary_emb.set_state_dict(Rotary().state_dict())
        return model(rows(), positions())

    return TurnedInPairs(Rotary(speed=0.0)), run


@same_when_patched
def test_frequencies_depend_on_the_length_and_positions_skip():
    class Scaling(nn.Layer):
        def forward(self, x, seq_len):
            speed = 0.25 if seq_len > 16 else 1.0
            return [table[0] for table in Rotary(speed=speed)(None, paddle.arange(64)[None])]

    return Indexing(Scaling()), lambda model: model(rows(), positions() * 5)


class Cached(nn.Layer):
    def __init__(self, dim):
        super().__init__()
        self.build(dim)

    def build(self, dim, length=16):
        self.cos_cached, self.sin_cached = (x[0] for x in Rotary(dim)(None, paddle.arange(length)[None]))

    def forward(self, x, position_ids):
        return F.embedding(position_ids, self.cos_cached), F.embedding(position_ids, self.sin_cached)


@same_when_patched
def test_layers_of_one_class_cache_tables_of_different_widths():
    layers = nn.LayerList([PartlyTurned(Cached(dim)) for dim in (HEAD_DIM, HEAD_DIM // 2)])
    return layers, lambda model: paddle.stack([layer(rows(), positions()) for layer in model])


@same_when_patched
def test_cached_tables_become_narrower():
    def run(model):
        model(rows(), positions())
        model.rotary_emb.build(HEAD_DIM // 2)
        return model(rows(), positions())

    return PartlyTurned(Cached(HEAD_DIM)), run


@same_when_patched
def test_a_decorator_of_the_rotary_layer_reads_its_input():
    def interpolating(forward):
        @wraps(forward)
        def wrapper(self, x, position_ids):
            return forward(self, x, position_ids // 2 if x.shape[2] > 32 else position_ids)

        return wrapper

    class Decorated(Rotary):
        forward = interpolating(Rotary.forward)

    layers = nn.LayerList([PartlyTurned(Decorated()), Mlp()])
    return layers, lambda model: model[0](rows(), positions())


@same_when_patched
def test_a_negative_position_in_a_table_that_has_grown():
    class Growing(Rotary):
        seq_len_cached = 0

        def forward(self, x, seq_len):
            self.seq_len_cached = max(self.seq_len_cached, seq_len)
            angles = (paddle.arange(self.seq_len_cached, dtype="float32")[:, None] * self.inv_freq).tile([2])
            return angles.cos(), angles.sin()

    class Cutting(Attention):
        def forward(self, x, position_ids):
            q, k, v = self.heads(x)
            cos, sin = (y[: k.shape[2]][position_ids] for y in self.rotary_emb(v, seq_len=k.shape[2]))
            return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)

    def run(model):
        model.rotary_emb(None, 20)
        return model(rows(), positions() - 1)

    return Cutting(Growing()), run


def test_tables_may_grow_under_paddles_decorator():
    class NoGradient(Cached):
        forward = paddle.no_grad()(Cached.forward)

    layer = PartlyTurned(NoGradient(HEAD_DIM))
    assert pf.patch(layer, verbose=False)
    for length in (16, 32):
        layer.rotary_emb.build(HEAD_DIM, length)
        with pf.record_backends() as served:
            layer(rows(), positions())
        assert any("attention" in name for name, _ in served)


class TwoBases(nn.Layer):
    def forward(self, x, position_ids=None, local_ids=None):
        ids, base = (local_ids, 1e2) if position_ids is None else (position_ids, 1e6)
        angles = (ids.astype("float32")[..., None] * base ** -paddle.linspace(0, 1, 4)).tile([1, 1, 2])
        return angles.cos(), angles.sin()


class Local(CachingAttention):
    def __init__(self):
        super().__init__()
        self.rotary_emb = TwoBases()

    def forward(self, x, position_ids):
        return self.attend(x, None, None, self.rotary_emb(x, local_ids=position_ids))


def test_positions_under_another_keyword():
    assert_same_call(Local(), rows(), positions())


class EitherWay(Rotary):
    def forward(self, x, position_ids=None, seq_len=None):
        length = seq_len or int(position_ids.max()) + 1
        return tuple(table[0] for table in super().forward(None, paddle.arange(length)[None] / length))


def test_a_rotary_layer_gets_the_arguments_that_the_forward_gives_it():
    class ByPositions(Attention):
        def forward(self, x, position_ids):
            q, k, v = self.heads(x)
            cos, sin = (table[position_ids] for table in self.rotary_emb(v, position_ids))
            return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)

    layer, packed = ByPositions(EitherWay()), positions() % 3
    expected = layer(rows(), packed).numpy()
    pf.patch(layer, verbose=False)
    assert_close(layer(rows(), packed).numpy(), expected)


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
        lambda cos, sin: reversed((sin, cos)),
    ],
    ids=["four tables", "none", "a broadcast sin", "an iterator"],
)
def test_a_rotary_layer_whose_result_changes_form(far):
    layer = TurnsKeysApart(Varying(far))
    expected = layer(rows(), FAR).numpy()
    assert "" in pf.patch(layer, verbose=False).replaced
    assert_close(layer(rows(), FAR).numpy(), expected)


def test_a_rotary_layer_that_always_returns_an_iterator():
    layer = TurnsKeysApart(Varying(max, reversed))
    assert "does not return a pair" in pf.patch(layer, verbose=False).left[""]


def test_a_rotary_layer_that_begins_to_return_a_named_tuple():
    swapped = namedtuple("Swapped", "sin cos")(*Rotary()(None, FAR))

    class ByName(Attention):
        def forward(self, x, position_ids):
            q, k, v = self.heads(x)
            tables = self.rotary_emb(x, position_ids)
            tables = (tables.cos, tables.sin) if hasattr(tables, "cos") else tables
            return self.attend(turned(q, *tables), turned(k, *tables), v)

    layer = ByName(Varying(lambda cos, sin: swapped))
    expected = layer(rows(), FAR).numpy()
    assert "" in pf.patch(layer, verbose=False).replaced
    assert_close(layer(rows(), FAR).numpy(), expected)


def test_a_rule_that_reads_tables_from_position_ids():
    layer = TurnsKeysApart(Rotary())
    expected = layer(rows(), FAR).numpy()
    rule = DecoderAttention("position_ids", lambda x, ids: x.rotary_emb(None, ids), cache_layout="bhsd")
    assert "with no rule" in pf.patch(layer, rules={TurnsKeysApart: rule}, verbose=False).left[""]
    assert_close(layer(rows(), FAR).numpy(), expected)


class WholeTable(Rotary):
    def forward(self, x, seq_len):
        return [table[0] for table in super().forward(None, paddle.arange(64)[None])]


class LookingUp(Attention):
    def __init__(self, look_up):
        super().__init__(WholeTable())
        self.look_up = look_up

    def forward(self, x, position_ids):
        q, k, v = self.heads(x)
        cos, sin = (self.look_up(table, position_ids) for table in self.rotary_emb(v, seq_len=k.shape[2]))
        return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)


LOOK_UPS = {
    "plain": lambda table, ids: table[ids],
    "stretched": lambda table, ids: paddle.concat([table[:32], table[32:].repeat_interleave(2, 0)])[ids],
    "periodic": lambda table, ids: table[:16].tile([4, 1])[ids],
    "with a padding row": lambda table, ids: F.embedding(ids, table, padding_idx=40),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_rows_of_a_table_that_probes_do_not_reach(name):
    layer = LookingUp(LOOK_UPS[name])
    assert_same_call(layer, normal(1, 48, WIDTH), paddle.arange(48)[None])
    assert ("" in pf.patch(layer, verbose=False).replaced) == (name == "plain")


def test_a_table_that_is_extended_before_it_is_indexed():
    layer = LookingUp(lambda table, ids: paddle.concat([table, -table])[ids])
    assert_same_call(layer, normal(1, 80, WIDTH), paddle.arange(80)[None])


@pytest.mark.parametrize("from_ids", [True, False])
@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_any_number_of_position_axes(axes, from_ids):
    class ByAxes(Rotary):
        def __init__(self):
            super().__init__()
            self.state = SimpleNamespace(axes=3)

        def forward(self, x, position_ids):
            if position_ids.ndim == 2:
                position_ids = paddle.stack([position_ids * (i + 1) for i in range(self.state.axes)])
            angles = (position_ids[..., None].astype("float32") * self.inv_freq).tile([2])
            return angles.cos(), angles.sin()

    class Sectioned(Attention):
        mrope_section = (1, 1, 1, 1)

        def forward(self, x, position_ids):
            q, k, v = self.heads(x)
            runs = [table.split(HEAD_DIM, -1) for table in self.rotary_emb(x, position_ids)]
            cos, sin = (paddle.concat([run[i % len(run)] for i, run in enumerate(y)], -1) for y in runs)
            return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)

    stock = Sectioned(ByAxes())
    layer = copy.deepcopy(stock)
    assert "" in pf.patch(layer, verbose=False).replaced
    layer.rotary_emb.state.axes = stock.rotary_emb.state.axes = axes
    ids = paddle.stack([positions() * (i + 1) for i in range(axes)]) if from_ids else positions()
    assert_close(layer(rows(), ids).numpy(), stock(rows(), ids).numpy())


def test_an_empty_batch_has_no_largest_position():
    class Table(Rotary):
        def forward(self, x, seq_len):
            return [table[0] for table in super().forward(None, paddle.arange(seq_len)[None])]

    class Sized(Indexing):
        def heads(self, x):
            shape = [*x.shape[:2], WIDTH // HEAD_DIM, HEAD_DIM]
            return [
                p(x).reshape(shape).transpose([0, 2, 1, 3]) for p in (self.q_proj, self.k_proj, self.v_proj)
            ]

    assert "" in pf.patch(layer := Sized(Table()), verbose=False).replaced
    assert layer(rows()[:0], positions()[:0]).shape == [0, 5, WIDTH]


@same_when_patched
def test_a_position_is_a_scalar():
    class Widening(Rotary):
        def forward(self, x, position_ids):
            return super().forward(x, paddle.atleast_2d(position_ids))

    return PartlyTurned(Widening()), lambda model: model(rows()[:, :1], paddle.to_tensor(5))


@same_when_patched
def test_a_table_without_a_batch_axis_shrinks_to_one_row():
    class Shrinking(Rotary):
        def forward(self, x, position_ids):
            count = None if position_ids.max() > 0 else 1
            return [table[0, :count] for table in super().forward(None, position_ids)]

    class Unbatched(PartlyTurned):
        def turn(self, x, cos, sin):
            return turned(x, cos[None], sin[None])

    return Unbatched(Shrinking()), lambda model: model(rows(), positions() * 0)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_tables_with_a_head_axis_before_the_tokens_are_no_fault_of_ours():
    class WithHeads(Rotary):
        def forward(self, x, position_ids):
            return [table.unsqueeze(1) for table in super().forward(x, position_ids)]

    class Squeezing(PartlyTurned):
        def turn(self, x, cos, sin):
            return turned(x, cos.squeeze(1), sin.squeeze(1))

    assert_same_call(Squeezing(WithHeads()), rows(), positions())


def test_a_kind_of_call_is_not_fused_if_the_layer_refuses_one_of_its_probes():
    class Short(Rotary):
        def forward(self, x, position_ids):
            assert position_ids.max() < 10
            return super().forward(x, position_ids)

    class TopLeft(Attention):
        def forward(self, x, position_ids, past_key_value=None):
            q, k, v = self.heads(x)
            tables = self.rotary_emb(x, position_ids)
            q, k = turned(q, *tables), turned(k, *tables)
            if past_key_value is not None:
                k, v = past_key_value.update(k, v, self.layer_idx)
            return self.attend(q, k, v, paddle.triu(paddle.full([q.shape[2], k.shape[2]], -1e9), 1))

    def answer():
        cache = GrowingCache()
        cache.update(normal(2, 4, 3, HEAD_DIM), normal(2, 4, 3, HEAD_DIM, seed=1), 0)
        return layer(rows(), positions(), cache).numpy()

    layer = TopLeft(Short())
    expected = answer()
    pf.patch(layer, verbose=False)
    assert_close(answer(), expected)


@same_when_patched
def test_tables_for_a_larger_batch():
    class Bucketed(Rotary):
        def forward(self, x, position_ids):
            ids = position_ids.tile([2, 1]) if position_ids.shape[0] > 4 else position_ids
            angles = (ids[..., None].astype("float32") * self.inv_freq).tile([1, 1, 2])
            return angles.cos(), angles.sin()

    class Slicing(Attention):
        def forward(self, x, position_ids):
            q, k, v = self.heads(x)
            cos, sin = (table[: x.shape[0]] for table in self.rotary_emb(v, position_ids))
            return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)

    return Slicing(Bucketed()), lambda layer: layer(normal(5, 5, WIDTH), paddle.arange(5).expand([5, 5]))
