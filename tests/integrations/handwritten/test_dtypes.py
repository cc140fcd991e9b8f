"""Hand-written layers that branch on a dtype, or get an unusual one."""

import paddle
from paddle import nn

import paddle_fusion as pf
from paddle_fusion.integrations.serving import fused_forward
from tests.integrations.handwritten.layers import (
    WIDTH,
    Attention,
    Block,
    Mlp,
    Rotary,
    Turning,
    is_fused,
    normal,
    positions,
    rows,
    same_when_patched,
    turned,
)


@same_when_patched
def test_an_activation_is_given_complex_values():
    return Mlp(nn.Silu()), lambda model: paddle.as_real(model.act(rows().astype("complex64")))


@same_when_patched
def test_a_linear_is_given_complex_values():
    def run(model):
        weight = model.fc1.weight.astype("complex64")
        model.fc1.weight, model.fc1.bias = type(model.fc1.weight).from_tensor(weight), None
        return paddle.as_real(model.fc1(rows().astype("complex64")))

    return Mlp(), run


def test_float64_tables_promote_the_keys():
    layer, tables = Turning(), [x.astype("float64") for x in Rotary()(None, positions())]
    assert "" in pf.patch(layer, verbose=False).replaced
    with paddle.no_grad():
        assert layer(rows(), tables)[1][0].dtype == paddle.float64


@paddle.no_grad()
def test_a_block_that_drops_its_mask_in_16_bits():
    class Flash(Block):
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


@same_when_patched
def test_a_weight_becomes_complex():
    def run(model):
        weight = paddle.complex(normal(WIDTH, 48), normal(WIDTH, 48, seed=1))
        model.fc1.weight, model.fc1.bias = paddle.base.framework.EagerParamBase.from_tensor(weight), None
        return paddle.as_real(model.fc1(rows()))

    return Mlp(), run


@same_when_patched
def test_angles_arrive_in_16_bits():
    class Widening(Attention):
        def forward(self, x, rotary_pos_emb):
            q, k, v = self.heads(x)
            angles = rotary_pos_emb.astype("float32")
            tables = [y.tile([1, 2])[None] for y in (angles.cos(), angles.sin())]
            return self.attend(turned(q, *tables), turned(k, *tables), v)

    return Widening(), lambda model: model(rows(), (9 * normal(5, 4)).astype("bfloat16"))


def test_a_wider_mask_or_tables_are_fused_only_if_the_forward_casts_back():
    class Promoting(Attention):
        def forward(self, x, attention_mask=None, position_embeddings=None):
            q, k, v = self.heads(x)
            q, k = (turned(y, *position_embeddings) for y in (q, k))
            weights = nn.functional.softmax(q @ k.transpose([0, 1, 3, 2]) * 8**-0.5 + attention_mask)
            return self.o_proj((self.cast(weights, q) @ v).transpose([0, 2, 1, 3]).flatten(2))

        def cast(self, weights, q):
            return weights

    class Casting(Promoting):
        def cast(self, weights, q):
            return weights.astype(q.dtype)

    class Holding(Block):
        def forward(self, x, attention_mask, position_embeddings):
            x = x + self.attn(self.norm1(x), attention_mask, position_embeddings)
            return x + self.mlp(self.norm2(x))

    def fuses(layer, mask, tables):
        mask, tables = normal(2, 1, 5, 5).astype(mask), [normal(2, 5, 8).astype(tables)] * 2
        return is_fused(layer, "float16", attention_mask=mask, position_embeddings=tables)

    block = Holding()
    block.attn = Casting()
    pf.patch(nn.LayerList([promoting := Promoting(), block]), verbose=False)
    for layer in (promoting, block.attn, block):
        assert fuses(layer, "float16", "float16") and not fuses(layer, "float16", "float32")
        assert fuses(layer, "float32", "float16") == (layer is not promoting)


def test_the_output_is_cast_to_the_masks_dtype():
    class Narrowing(Attention):
        def forward(self, x, attention_mask):
            return self.attend(*self.heads(x), attention_mask).astype(attention_mask.dtype)

    assert "" in pf.patch(layer := Narrowing(), verbose=False).replaced
    assert layer(rows(), paddle.zeros([2, 1, 5, 5], "float16")).dtype == paddle.float16
