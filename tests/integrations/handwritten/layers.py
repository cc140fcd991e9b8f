"""Small layers as users write them, from which each test derives one with an unusual trait."""

import copy
from functools import wraps

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import paddle_fusion as pf
from paddle_fusion.integrations.serving import fused_forward
from tests.integrations.tiny import assert_close

WIDTH, HEADS, HEAD_DIM = 32, 4, 8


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
        self.head_dim, self.layer_idx = HEAD_DIM, 0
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


class Turning(Attention):
    def forward(self, x, position_embeddings):
        q, k, v = self.heads(x)
        k = turned(k, *position_embeddings)
        return self.attend(turned(q, *position_embeddings), k, v), (k, v)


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


class CachingAttention(nn.Layer):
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


def is_fused(layer, dtype, **kwargs):
    """Paddle has no 16-bit matmul on a CPU, so the call is not made."""
    layer.to(dtype=dtype)
    return fused_forward(layer).form_for(layer, (rows().astype(dtype),), kwargs)[0] is not None


def same_when_patched(build):
    """Makes a test of `build`, which gives a model and a function that runs it."""

    def answer(patch):
        paddle.seed(0)
        model, run = build()
        model.eval()
        if patch:
            assert pf.patch(model, verbose=False).replaced
        paddle.seed(1)
        with paddle.no_grad():
            return run(model).numpy()

    @wraps(build)
    def test():
        assert_close(answer(patch=True), answer(patch=False))

    return test


def assert_same_call(stock, *arguments):
    """With gradients enabled, and whether or not the layer is fused."""
    layer = copy.deepcopy(stock)
    pf.patch(layer, verbose=False)
    assert_close(layer(*arguments).numpy(), stock(*arguments).numpy())
