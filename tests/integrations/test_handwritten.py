"""Small layers as users write them, each with one trait that a fused form could miss."""

import threading
from collections import OrderedDict, namedtuple
from functools import partial, wraps
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations.tiny import assert_close

WIDTH, HEADS, HEAD_DIM = 32, 4, 8
LOCAL = threading.local()
CASES = []


def case(build):
    """`build` gives a model, and a function that runs it."""
    CASES.append(build)
    return build


def normal(*shape, seed=0):
    return paddle.to_tensor(np.random.default_rng(seed).normal(size=shape).astype("float32"))


def rows():
    return normal(2, 5, WIDTH)


def positions():
    return paddle.arange(5).expand([2, 5])


def turned(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos.unsqueeze(1) + paddle.concat([-x[..., half:], x[..., :half]], -1) * sin.unsqueeze(1)


class Mlp(nn.Layer):
    def __init__(self, act=F.silu):
        super().__init__()
        self.fc1, self.fc2, self.act = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH), act

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class Rotary(nn.Layer):
    def __init__(self, dim=HEAD_DIM, speed=1.0):
        super().__init__()
        self.register_buffer("inv_freq", speed * 1e4 ** (-paddle.arange(0, dim, 2, dtype="float32") / dim))

    def forward(self, x, position_ids):
        angles = (position_ids[..., None].astype("float32") * self.inv_freq).tile([1, 1, 2])
        return angles.cos(), angles.sin()


class Attention(nn.Layer):
    def __init__(self, rotary=None):
        super().__init__()
        self.head_dim = HEAD_DIM
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        if rotary is not None:
            self.rotary_emb = rotary

    def heads(self, x):
        projections = self.q_proj, self.k_proj, self.v_proj
        return [p(x).reshape([0, 0, HEADS, -1]).transpose([0, 2, 1, 3]) for p in projections]

    def attend(self, q, k, v, mask=None):
        scores = paddle.matmul(q, k, transpose_y=True) * self.head_dim**-0.5
        if mask is not None:
            scores = scores + mask
        return self.o_proj((F.softmax(scores, -1) @ v).transpose([0, 2, 1, 3]).flatten(2))

    def forward(self, x, attention_mask=None, use_cache=True, **kwargs):
        q, k, v = self.heads(x)
        return self.attend(q, k, v, attention_mask), ((k, v) if use_cache else None)


class PartlyTurned(Attention):
    def turn(self, x, cos, sin):
        dim = cos.shape[-1]
        return paddle.concat([turned(x[..., :dim], cos, sin), x[..., dim:]], -1)

    def forward(self, x, position_ids):
        q, k, v = self.heads(x)
        cos, sin = self.rotary_emb(v, position_ids)
        return self.attend(self.turn(q, cos, sin), self.turn(k, cos, sin), v)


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


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = (
            nn.LayerNorm(WIDTH),
            Attention(),
            nn.LayerNorm(WIDTH),
            Mlp(),
        )

    def forward(self, x, attention_mask=None, **kwargs):
        attended, cache = self.attn(self.norm1(x), attention_mask, **kwargs)
        x = x + attended
        return x + self.mlp(self.norm2(x)), cache


@case
def a_default_of_the_attention_reaches_it_through_kwargs():
    return Block(), lambda model: model(rows())[1][0]


@case
def a_padding_mask_is_not_causal():
    class Stack(nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = nn.LayerList([Block()])

        def _update_causal_mask(self, keep):
            return (1 - keep[:, None, None, :]) * paddle.finfo(paddle.float32).min

        def forward(self, x, keep):
            return self.layers[0](x, self._update_causal_mask(keep), use_cache=False)[0]

    return Stack(), lambda model: model(rows(), paddle.to_tensor([[1.0, 1, 1, 1, 1], [1, 1, 1, 0, 0]]))


@case
def a_negative_position_counts_from_the_end_of_the_table():
    class Table(nn.Layer):
        def __init__(self):
            super().__init__()
            self.cos, self.sin = (x[0] for x in Rotary()(None, paddle.arange(64)[None]))

        def forward(self, x, seq_len):
            return self.cos[:seq_len], self.sin[:seq_len]

    return Indexing(Table()), lambda model: model(rows(), positions() - 1)


@case
def the_forward_reads_an_attribute_of_a_projection():
    class Scaled(Mlp):
        def forward(self, x):
            return self.fc2(self.act(self.fc1(x))) * getattr(self.fc2, "multiplier", 1.0)

    layer = Scaled()
    layer.fc2.multiplier = 0.25
    return layer, lambda model: model(rows())


@case
def the_forward_asks_for_the_class_of_a_projection():
    class Halving(nn.Linear):
        pass

    class ByClass(Mlp):
        def forward(self, x):
            hidden = self.act(self.fc1(x))
            return self.fc2(hidden * 0.5 if isinstance(self.fc2, Halving) else hidden)

    layer = ByClass()
    layer.fc2 = Halving(48, WIDTH)
    return layer, lambda model: model(rows())


@case
def two_activations_share_a_decorator():
    return nn.Sequential(Mlp(F.log_sigmoid), Mlp(F.silu), Mlp(F.log_sigmoid)), lambda model: model(rows())


@case
def a_thread_local_flag_is_set_after_patching():
    class Skipping(Mlp):
        def forward(self, x):
            return x if getattr(LOCAL, "skip", False) else self.fc2(self.act(self.fc1(x)))

    def run(model):
        LOCAL.skip = True
        return model(rows())

    LOCAL.skip = False
    return Skipping(), run


@case
def layers_of_one_class_turn_different_widths():
    layers = nn.LayerList([PartlyTurned(Rotary(dim)) for dim in (HEAD_DIM // 2, HEAD_DIM)])
    return layers, lambda model: paddle.stack([layer(rows(), positions()) for layer in model])


@case
def frequencies_are_loaded_after_patching():
    def run(model):
        model.rotary_emb.set_state_dict(Rotary().state_dict())
        return model(rows(), positions())

    return TurnedInPairs(Rotary(speed=0.0)), run


@case
def the_head_dim_is_a_float():
    layer = Attention()
    layer.head_dim = WIDTH / HEADS
    return layer, lambda model: model(rows())[0]


@case
def a_layout_is_harmless_for_two_rows_only():
    class Shuffling(Mlp):
        def forward(self, x):
            y = self.fc2(self.act(self.fc1(x)))
            for _ in range(2):
                y = y.reshape([x.shape[0], 2, -1]).transpose([1, 0, 2]).reshape(x.shape)
            return y

    return Shuffling(), lambda model: model(normal(3, 5, WIDTH))


@case
def random_projections_are_called_in_another_order():
    class Dropping(nn.Linear):
        def forward(self, x):
            return super().forward(F.dropout(x, 0.3))

    class UpFirst(nn.Layer):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = Dropping(WIDTH, 48), Dropping(WIDTH, 48), nn.Linear(48, WIDTH)

        def forward(self, x):
            return self.down(self.up(x) * F.silu(self.gate(x)))

    return UpFirst(), lambda model: model(rows())


@case
def a_bias_is_a_plain_tensor():
    def run(model):
        del model.fc1.bias
        model.fc1.bias = normal(48)
        return model(rows())

    return Mlp(), run


@case
def a_norms_bias_is_a_buffer():
    def run(model):
        del model.norm2.bias
        model.norm2.register_buffer("bias", normal(WIDTH))
        return model(rows())[0]

    return Block(), run


@case
def a_bias_broadcasts():
    def run(model):
        model.fc2.bias = model.create_parameter([1])
        return model(rows())

    layer = Mlp()
    layer.fc1.bias = layer.create_parameter([1, 48])
    return layer, run


@case
def a_cache_object_stores_float16():
    class HalfCache:
        def update(self, k, v, layer_idx):
            return k.astype("float16"), v.astype("float16")

    class Casting(Attention):
        layer_idx = 0

        def forward(self, x, past_key_value=None):
            q, k, v = self.heads(x)
            if past_key_value is not None:
                k, v = past_key_value.update(k, v, self.layer_idx)
            return self.attend(q, k.astype(q.dtype), v.astype(q.dtype))

    return Casting(), lambda model: model(rows(), HalfCache())


@case
def the_tables_are_two_arguments():
    class Apart(Attention):
        def forward(self, x, cos, sin):
            q, k, v = self.heads(x)
            return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)

    return Apart(), lambda model: model(rows(), *Rotary()(None, positions()))


@case
def a_subclass_of_linear_drops_heads_after_patching():
    class Elastic(nn.Linear):
        inputs = outputs = WIDTH

        def forward(self, x):
            return F.linear(x, self.weight[: self.inputs, : self.outputs], self.bias[: self.outputs])

    class AnyHeads(Attention):
        def heads(self, x):
            projections = self.q_proj, self.k_proj, self.v_proj
            return [p(x).reshape([0, 0, -1, HEAD_DIM]).transpose([0, 2, 1, 3]) for p in projections]

    def run(model):
        layer = model[1]
        layer.q_proj.outputs = layer.k_proj.outputs = layer.v_proj.outputs = layer.o_proj.inputs = 16
        return model(rows())[0]

    layer = AnyHeads()
    layer.q_proj, layer.k_proj, layer.v_proj, layer.o_proj = (Elastic(WIDTH, WIDTH) for _ in range(4))
    return nn.Sequential(Mlp(), layer), run


@case
def a_hook_gives_one_row_for_the_batch():
    def run(model):
        model.attn.v_proj.register_forward_post_hook(lambda *_: normal(1, 5, WIDTH))
        return model(rows(), use_cache=True)[0]

    return Block(), run


@case
def a_linear_gets_a_weight_for_each_row():
    def run(model):
        model.fc1.weight = model.create_parameter([2, WIDTH, 48])
        return model(rows())

    return Mlp(), run


@case
def a_pair_is_returned_beside_a_cache_object():
    class Passing:
        def update(self, k, v, layer_idx):
            return k, v

    class Returning(Attention):
        layer_idx = 0

        def forward(self, x, past_key_value=None):
            q, k, v = self.heads(x)
            if past_key_value is not None:
                k, v = past_key_value.update(k, v, self.layer_idx)
            return self.attend(q, k, v), (k, v)

    return Returning(), lambda model: model(rows(), Passing())[1][0]


@case
def a_mask_has_more_queries_than_keys():
    class Stack(nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = nn.LayerList([Mlp()])

        def _prepare_decoder_attention_mask(self):
            return normal(2, 1, 5, 3)

    return Stack(), lambda model: model._prepare_decoder_attention_mask()


@case
def a_padded_mask_is_wider_than_the_keys():
    class Causal(Attention):
        def forward(self, x, attention_mask):
            q, k, v = self.heads(x)
            later = paddle.full([x.shape[1], x.shape[1]], -1e9).triu(1)
            return self.attend(q, k, v, attention_mask[:, :, :, : k.shape[2]] + later)

    mask = paddle.zeros([2, 1, 1, 6])
    mask[1, ..., 0] = -1e9
    return Causal(), lambda model: model(rows(), mask)


@case
def frequencies_depend_on_the_length_and_positions_skip():
    class Scaling(nn.Layer):
        def forward(self, x, seq_len):
            speed = 0.25 if seq_len > 16 else 1.0
            return [table[0] for table in Rotary(speed=speed)(None, paddle.arange(64)[None])]

    return Indexing(Scaling()), lambda model: model(rows(), positions() * 5)


@case
def hooks_are_cleared_and_one_is_added():
    def run(model):
        model(rows())
        model.act._forward_post_hooks = OrderedDict()
        model.act.register_forward_post_hook(lambda layer, inputs, y: y / 2)
        return model(rows())

    return Mlp(nn.GELU()), run


@case
def a_config_raises_key_error():
    class Config(dict):
        __getattr__ = dict.__getitem__

    block = Block()
    block.config = block.attn.config = block.mlp.config = Config(width=WIDTH)
    return block, lambda model: model(rows())[0]


@case
def the_mask_maker_is_no_method():
    class Stack(nn.Layer):
        _update_causal_mask = partial(paddle.full, fill_value=1.0)

        def __init__(self):
            super().__init__()
            self.layers = nn.LayerList([Mlp()])

    return Stack(), lambda model: model._update_causal_mask([2])


@case
def the_mask_of_an_empty_batch():
    class Stack(nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = nn.LayerList([Mlp()])

        def _update_causal_mask(self):
            return paddle.zeros([0, 1, 5, 5])

    return Stack(), lambda model: paddle.to_tensor(list(model._update_causal_mask().shape), "float32")


@case
def weights_are_initialised_after_patching():
    def run(model):
        for weight in model.parameters():
            weight.initialize()
        return model(rows())

    with paddle.LazyGuard():
        return Mlp(), run


class Turning(Attention):
    def forward(self, x, position_embeddings):
        q, k, v = self.heads(x)
        k = turned(k, *position_embeddings)
        return self.attend(turned(q, *position_embeddings), k, v), (k, v)


class Cached(nn.Layer):
    def __init__(self, dim):
        super().__init__()
        self.build(dim)

    def build(self, dim, length=16):
        self.cos_cached, self.sin_cached = (x[0] for x in Rotary(dim)(None, paddle.arange(length)[None]))

    def forward(self, x, position_ids):
        return F.embedding(position_ids, self.cos_cached), F.embedding(position_ids, self.sin_cached)


@case
def a_past_is_of_a_class_that_is_not_extended():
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


@case
def the_tables_are_a_named_tuple():
    class ByName(Turning):
        def forward(self, x, position_embeddings):
            if hasattr(position_embeddings, "cos"):
                position_embeddings = position_embeddings.cos, position_embeddings.sin
            return super().forward(x, position_embeddings)

    tables = namedtuple("Tables", "sin cos")(*Rotary()(None, positions())[::-1])
    return ByName(), lambda model: model(rows(), tables)[0]


@case
def layers_of_one_class_cache_tables_of_different_widths():
    layers = nn.LayerList([PartlyTurned(Cached(dim)) for dim in (HEAD_DIM, HEAD_DIM // 2)])
    return layers, lambda model: paddle.stack([layer(rows(), positions()) for layer in model])


@case
def cached_tables_become_narrower():
    def run(model):
        model(rows(), positions())
        model.rotary_emb.build(HEAD_DIM // 2)
        return model(rows(), positions())

    return PartlyTurned(Cached(HEAD_DIM)), run


@case
def a_decorator_of_the_rotary_layer_reads_its_input():
    def interpolating(forward):
        @wraps(forward)
        def wrapper(self, x, position_ids):
            return forward(self, x, position_ids // 2 if x.shape[2] > 32 else position_ids)

        return wrapper

    class Decorated(Rotary):
        forward = interpolating(Rotary.forward)

    layers = nn.LayerList([PartlyTurned(Decorated()), Mlp()])
    return layers, lambda model: model[0](rows(), positions())


@case
def the_tables_have_a_larger_batch_than_the_input():
    return Turning(), lambda model: model(rows()[:1], Rotary()(None, positions()))[1][0]


@case
def the_sines_broadcast_and_the_cosines_do_not():
    cos, sin = Rotary()(None, positions())
    return Turning(), lambda model: model(rows(), (cos, sin[:1]))[0]


@case
def an_activation_is_given_complex_values():
    return Mlp(nn.Silu()), lambda model: paddle.as_real(model.act(rows().astype("complex64")))


@case
def a_linear_is_given_complex_values():
    def run(model):
        weight = model.fc1.weight.astype("complex64")
        model.fc1.weight, model.fc1.bias = type(model.fc1.weight).from_tensor(weight), None
        return paddle.as_real(model.fc1(rows().astype("complex64")))

    return Mlp(), run


@case
def a_decorator_has_another_default():
    class Forgetful(Attention):
        def forward(self, x, use_cache=False):
            return super().forward(x, use_cache=use_cache)

    class Caching(Forgetful):
        @wraps(Forgetful.forward)
        def forward(self, x, use_cache=True):
            return super().forward(x, use_cache)

    return Caching(), lambda model: model(rows())[1][0]


@case
def a_decorator_drops_a_default():
    class Forgetful(Attention):
        @wraps(Attention.forward)
        def forward(self, x, **kwargs):
            return super().forward(x, kwargs.get("attention_mask"), kwargs.get("use_cache"))

    return Forgetful(), lambda model: paddle.to_tensor([float(model(rows())[1] is None)])


@case
def the_config_gets_other_sections_than_the_layer_has_copied():
    class Sectioned(Attention):
        def __init__(self):
            super().__init__()
            self.config = SimpleNamespace(rope_scaling={"mrope_section": [1, 1, 2]})
            self.sections = [1, 1, 2] * 2

        def forward(self, x, position_embeddings):
            q, k, v = self.heads(x)
            runs = [table.split(self.sections, -1) for table in position_embeddings]
            cos, sin = (paddle.concat([run[i % 3] for i, run in enumerate(x)], -1) for x in runs)
            return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)

    def run(model):
        model.config.rope_scaling["mrope_section"] = [2, 1, 1]
        with pf.record_backends() as served:
            y = model(rows(), [normal(3, 2, 5, HEAD_DIM, seed=seed) for seed in (1, 2)])
        assert any(name == "attention" for name, _ in served) == ("forward" in vars(model))
        return y

    return Sectioned(), run


@case
def a_head_dim_that_the_forward_does_not_read_is_changed():
    class Literal(Turning):
        def attend(self, q, k, v):
            weights = F.softmax(q @ k.transpose([0, 1, 3, 2]) * HEAD_DIM**-0.5)
            return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2))

    def run(model):
        model.head_dim *= 2
        return model(rows(), Rotary()(None, positions()))[0]

    return Literal(), run


@case
def a_negative_position_in_a_table_that_has_grown():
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


@case
def the_callers_tables_are_reshaped_in_place():
    class Reshaping(Attention):
        def forward(self, x, position_embeddings):
            q, k, v = self.heads(x)
            cos, sin = (y.reshape_([-1, x.shape[1], HEAD_DIM]) for y in position_embeddings)
            return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)

    def run(model):
        tables = [normal(5, HEAD_DIM, seed=seed) for seed in (1, 2)]
        model(rows(), tables)
        return paddle.to_tensor([float(tables[0].ndim)])

    return Reshaping(), run


@pytest.mark.parametrize("build", CASES)
def test_patching_changes_no_answer(build):
    def answer(patch):
        paddle.seed(0)
        model, run = build()
        model.eval()
        if patch:
            assert pf.patch(model, verbose=False).replaced
        paddle.seed(1)
        with paddle.no_grad():
            return run(model).numpy()

    assert_close(answer(patch=True), answer(patch=False))


def test_float64_tables_promote_the_keys():
    layer, tables = Turning(), [x.astype("float64") for x in Rotary()(None, positions())]
    assert "" in pf.patch(layer, verbose=False).replaced
    with paddle.no_grad():
        assert layer(rows(), tables)[1][0].dtype == paddle.float64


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
