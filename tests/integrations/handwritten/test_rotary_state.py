"""Hand-written rotary layers that keep state, in themselves or outside."""

import copy
import warnings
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
    PartlyTurned,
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
        self.state = state

    def forward(self, x, position_ids):
        self.state.longest = max(self.state.longest, int(position_ids.max()))
        frequencies = (10.0 * self.state.longest) ** -paddle.linspace(0, 1, self.state.pairs)
        angles = (position_ids.astype("float32")[..., None] * frequencies).tile([1, 1, 2])
        return angles.cos(), angles.sin()


class PartlyTurning(CachingAttention):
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


def test_a_rotary_layer_that_writes_to_its_config():
    class Rescaling(Rotary):
        def forward(self, x, position_ids):
            self.config.scale = int(position_ids.max())
            return super().forward(None, position_ids)

    class Scaled(PartlyTurned):
        def turn(self, x, cos, sin):
            return super().turn(x * self.config.scale, cos, sin)

    layer = Scaled(Rescaling())
    layer.config = layer.rotary_emb.config = SimpleNamespace(scale=1)
    assert "may share" in pf.patch(layer, verbose=False).left[""]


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


class Counter(nn.Layer):
    calls = 0

    def forward(self):
        self.__class__.calls += 1


@pytest.mark.parametrize("helper", ["lambda", "list of lambdas", "sublayer", "class"])
def test_trial_runs_do_not_reach_state_through_a_helper(helper, monkeypatch):
    class Counting(Rotary):
        def __init__(self):
            super().__init__()
            self.calls, count = 0, lambda: self.advance()
            self.count = {"lambda": count, "list of lambdas": [count], "sublayer": Counter()}.get(
                helper, Counter
            )
            self.is_listed = helper == "list of lambdas"

        def advance(self):
            self.calls += 1

        def forward(self, x, position_ids):
            (self.count[0] if self.is_listed else self.count)()
            return super().forward(None, position_ids)

    monkeypatch.setattr(Counter, "calls", 0)
    assert "outside itself" in pf.patch(layer := PartlyTurned(Counting()), verbose=False).left[""]
    assert layer.rotary_emb.calls == Counter.calls == 0


class WritesThroughAlias(Rotary):
    def forward(self, x, position_ids):
        settings = self.rope_cache
        settings["gain"] = 1.0
        return super().forward(None, position_ids)


class WritesByKey(Rotary):
    def forward(self, x, position_ids):
        settings, key = self.rope_cache, "gain"
        settings[key] = 1.0
        return super().forward(None, position_ids)


class WritesToSharedCache(Rotary):
    def forward(self, x, position_ids):
        self.rope_cache["gain"] = 1.0
        return super().forward(None, position_ids)


@pytest.mark.parametrize("cls", [WritesThroughAlias, WritesByKey, WritesToSharedCache])
def test_a_write_to_shared_settings_is_found_under_any_name(cls):
    class Gaining(PartlyTurned):
        def turn(self, x, cos, sin):
            return turned(x, cos, sin) * self.settings["gain"]

    layer = Gaining(cls())
    layer.settings = layer.rotary_emb.rope_cache = {"gain": 1.0}
    assert "may share" in pf.patch(layer, verbose=False).left[""]


def test_a_positional_only_input_is_not_read_either():
    class Measuring(Rotary):
        def forward(self, x, /, position_ids, unused=None):
            return super().forward(None, position_ids * x.shape[2])

    assert "reads more of its input" in pf.patch(PartlyTurned(Measuring()), verbose=False).left[""]


def test_a_function_that_only_the_constructor_calls_and_local_writes_are_harmless():
    def initial(settings):
        warnings.warn(f"{settings} are experimental", stacklevel=1)

    class Configured(Rotary):
        def forward(self, x, position_ids):
            tables = []
            tables.append(position_ids * self.settings["gain"])
            tables[:1] = [position_ids]
            return super().forward(None, tables[0])

    class Gaining(PartlyTurned):
        def turn(self, x, cos, sin):
            return turned(x, cos, sin) * self.settings["gain"]

    layer = Gaining(Configured())
    layer.rotary_emb.rope_init_fn = initial
    layer.settings = layer.rotary_emb.settings = {"gain": 1.0}
    assert "" in pf.patch(layer, verbose=False).replaced


def advance(rotary):
    rotary.step()


def test_trial_runs_do_not_reach_state_through_a_function_that_is_given_the_layer():
    class Stepping(Rotary):
        def __init__(self):
            super().__init__()
            self.seen = []
            self.step = lambda: self.seen.append(1)

        def forward(self, x, position_ids):
            advance(self)
            return super().forward(None, position_ids)

    layer = PartlyTurned(Stepping())
    assert "outside itself" in pf.patch(layer, verbose=False).left[""]
    assert not layer.rotary_emb.seen
