"""Small decoder and vision blocks in the Hugging Face style, each with at most one deviation from it."""

import random
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

NORM = ["unit offset", "eps outside", "centred", "norm scale", "norm bias", "norm detach"]
MLP = ["swapped", "mlp clamp", "mlp far clamp", "mlp scale", "other activation", "mlp dropout", "long mlp"]
ATTENTION = ["scale", "slight scale", "cap", "far cap", "clip", "pairing", "partial", "no key rotation"]
ATTENTION += ["qk norm", "plain qk norm", "alibi", "sink", "window", "literal window", "far window"]
ATTENTION += ["config window", "unmasked window", "tiled heads", "dropout", "noisy training", "temperature"]
ATTENTION += ["strictly causal", "value scale", "detach", "unrotated cache", "counter"]
BLOCK = ["post norm", "four norms", "parallel", "residual scale", "normed residual", "layer scale"]
BLOCK += ["block window", "uses weights", "gives weights", "block dropout"]
# No run on a few inputs shows these.
NORM += ["tiny eps", "float16 norm"]
MLP += ["tiny term", "far batch", "rare noise", "logs", "global counter", "late layer", "float16 clamp"]
ATTENTION += ["numpy window", "trimmed cache", "far position", "tiny alibi", "tiny dropout", "weak causal"]
ATTENTION += ["shared cache", "far band", "far heads"]
BLOCK += ["far skip", "block logs", "tiny residual"]
DEVIATIONS = NORM + MLP + ATTENTION + BLOCK
FAR = 20000
LOG, CALLS = [], 0


def config_for(seed, deviation=None):
    """The seed picks among the ways in which a plain block may be written."""
    pick = random.Random(seed).choice
    vision = seed % 3 == 2
    return SimpleNamespace(
        deviation=deviation,
        vision=vision,
        hidden_size=32,
        heads=4,
        kv_heads=4 if vision else pick([1, 2, 4]),
        head_dim=pick([8, 16]),
        bias=pick([False, True]),
        merged=pick([False, True]),
        eps=pick([1e-6, 1e-5]),
        causal_by_itself=not vision and pick([False, True]),
        gives_weights=pick([False, True]) or deviation in ("uses weights", "gives weights"),
        cache_object=not vision and pick([False, True]),
        sliding_window=FAR if deviation == "config window" else None,
    )


class Cache:
    def __init__(self):
        self.pairs = {}

    def update(self, k, v, layer_idx):
        held = self.pairs.get(layer_idx, ())
        self.pairs[layer_idx] = (
            [paddle.concat(x, 2) for x in zip(held, (k, v), strict=True)] if held else (k, v)
        )
        return self.pairs[layer_idx]


class Norm(nn.Layer):
    def __init__(self, config, width):
        super().__init__()
        self.deviation, self.variance_epsilon = config.deviation, config.eps
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1.0))
        if config.deviation == "norm bias":
            self.bias = self.create_parameter([width], is_bias=True)

    def forward(self, hidden_states):
        x, how, eps = hidden_states, self.deviation, self.variance_epsilon
        variance = x.var(-1, unbiased=False, keepdim=True) if how == "centred" else x.square().mean(-1, True)
        eps = (
            1e-14
            if how == "tiny eps"
            else eps * 50
            if how == "float16 norm" and x.dtype == paddle.float16
            else eps
        )
        variance = variance.detach() if how == "norm detach" else variance
        x = x / (variance.sqrt() + eps) if how == "eps outside" else x * (variance + eps).rsqrt()
        x = x * (1 + self.weight if how == "unit offset" else self.weight)
        return x + self.bias if how == "norm bias" else x * 1.001 if how == "norm scale" else x


def count():
    global CALLS
    CALLS += 1


class Mlp(nn.Layer):
    layer_idx = 41

    def __init__(self, config):
        super().__init__()
        self.config, width = config, config.hidden_size
        self.up_proj, self.down_proj = nn.Linear(width, 48), nn.Linear(48, width)
        self.gate_proj = None if config.vision else nn.Linear(width, 48)
        self.act_fn = nn.Mish() if config.deviation == "other activation" else nn.Silu()
        self.dropout = nn.Dropout(0.3 * (config.deviation == "mlp dropout"))

    def forward(self, x):
        how, up = self.config.deviation, self.up_proj(x)
        up = up.clip(-7, 7) if how == "mlp clamp" else up.clip(-900, 900) if how == "mlp far clamp" else up
        if how == "tiny term":
            up = up + 1e-12 * up**3
        if (how == "far batch" and len(x) > FAR) or (how == "rare noise" and random.random() < 1e-9):
            up = up * 2
        if how == "logs":
            LOG.append(up.mean())
        if how == "global counter":
            count()
        if how == "float16 clamp" and up.dtype == paddle.float16:
            up = up.clip(-100, 100)
        if how == "late layer" and self.layer_idx > 40:
            up = up.clip(-900, 900)
        if self.gate_proj is None:
            hidden = self.act_fn(up)
        else:
            gate = self.gate_proj(x)
            hidden = gate * self.act_fn(up) if how == "swapped" else self.act_fn(gate) * up
        scaled = how == "mlp scale" or (how == "long mlp" and x.shape[-2] > 32)
        return self.dropout(self.down_proj(hidden)) * (1.01 if scaled else 1)


def windowed(length, keys, size):
    distance = paddle.arange(keys - length, keys)[:, None] - paddle.arange(keys)
    return (distance.abs() >= size).astype("float32") * -1e9


class Attention(nn.Layer):
    def __init__(self, config, layer_idx):
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_idx, config.head_dim
        how, width, size = config.deviation, config.hidden_size, config.head_dim
        widths = [heads * size for heads in (config.heads, config.kv_heads, config.kv_heads)]
        if config.merged:
            self.qkv_proj = nn.Linear(width, sum(widths), bias_attr=config.bias)
        else:
            self.q_proj, self.k_proj, self.v_proj = (
                nn.Linear(width, n, bias_attr=config.bias) for n in widths
            )
        self.o_proj = nn.Linear(widths[0], width, bias_attr=config.bias)
        self.scaling, self.attention_dropout = (
            size**-0.5,
            {"dropout": 0.2, "tiny dropout": 1e-9}.get(how, 0.0),
        )
        self.reach = {"window": 4, "far window": FAR, "numpy window": np.int64(FAR)}.get(how)
        self.softcap = {"cap": 30.0, "far cap": 5000.0}.get(how)
        self.calls = 0
        if how == "qk norm":
            self.q_norm, self.k_norm = Norm(config, size), Norm(config, size)
        if how == "sink":
            self.sinks = self.create_parameter([config.heads])

    def rotated(self, x, cos, sin):
        how, half = self.config.deviation, self.head_dim // 2
        turned = paddle.concat([-x[..., half:], x[..., :half]], -1)
        if how == "pairing":
            turned = paddle.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        y = x * cos.unsqueeze(-3) + turned * sin.unsqueeze(-3)
        return paddle.concat([y[..., :-2], x[..., -2:]], -1) if how == "partial" else y

    def forward(
        self,
        hidden_states,
        position_embeddings,
        attention_mask=None,
        past_key_value=None,
        use_cache=False,
        **kwargs,
    ):
        config, how, size = self.config, self.config.deviation, self.head_dim
        if how == "counter":
            self.calls += 1
        if config.merged:
            qkv = self.qkv_proj(hidden_states).split([config.heads * size, *[config.kv_heads * size] * 2], -1)
        else:
            qkv = [project(hidden_states) for project in (self.q_proj, self.k_proj, self.v_proj)]
        q, k, v = (x.reshape([0, 0, -1, size]).transpose([0, 2, 1, 3]) for x in qkv)
        q, k, v = (x.clip(-8, 8) if how == "clip" else x for x in (q, k, v))
        if how == "qk norm":
            q, k = self.q_norm(q), self.k_norm(k)
        if how == "plain qk norm":
            q, k = (F.normalize(x, axis=-1) for x in (q, k))
        if how == "temperature" and kwargs.get("position_ids") is not None:
            q = q * (1 + kwargs["position_ids"][:, None, :, None].astype("float32") / 100)
        if how == "far position" and kwargs.get("position_ids") is not None:
            q = q * (kwargs["position_ids"] < FAR).astype("float32")[:, None, :, None]
        q, unrotated = self.rotated(q.detach() if how == "detach" else q, *position_embeddings), k
        k = k if how == "no key rotation" else self.rotated(k, *position_embeddings)
        if past_key_value is not None and config.cache_object:
            k, v = past_key_value.update(
                k, v, self.layer_idx - self.layer_idx % 2 if how == "shared cache" else self.layer_idx
            )
        elif past_key_value is not None:
            k, v = paddle.concat([past_key_value[0], k], 2), paddle.concat([past_key_value[1], v], 2)
        pair = unrotated if how == "unrotated cache" and past_key_value is None else k, v
        pair = (k[:, :, -FAR:], v[:, :, -FAR:]) if how == "trimmed cache" else pair
        if how == "far heads":
            v = paddle.concat([v[:FAR], -v[FAR:]])
        groups = config.heads // config.kv_heads
        k, v = (
            x.tile([1, groups, 1, 1]) if how == "tiled heads" else x.repeat_interleave(groups, 1)
            for x in (k, v)
        )
        weights = self.weights(q @ k.transpose([0, 1, 3, 2]), attention_mask)
        out = self.o_proj(
            (weights @ (v * 1.01 if how == "value scale" else v)).transpose([0, 2, 1, 3]).flatten(2)
        )
        weights = weights if config.gives_weights else None
        return (out, weights) if config.cache_object else (out, weights, pair if use_cache else None)

    def weights(self, scores, mask):
        how, (length, keys) = self.config.deviation, scores.shape[-2:]
        scores = scores * self.scaling * {"scale": 2, "slight scale": 1.001}.get(how, 1)
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        if how == "alibi":
            scores = scores + 0.01 * paddle.arange(keys, dtype="float32")
        if how == "tiny alibi":
            scores = scores + 1e-9 * paddle.ones([length, keys]).cumsum(-1)
        if how == "far band":
            scores = scores + paddle.full([length, keys], -1e9).tril(-FAR)
        if how == "weak causal":
            scores = (scores * 250 + paddle.full([length, keys], -1e5).triu(keys - length + 1)) / 250
        literal = how == "literal window" or (how == "unmasked window" and mask is None)
        if size := self.reach or self.config.sliding_window or 100 * literal:
            scores = scores + windowed(length, keys, size)
        if self.config.causal_by_itself or how == "strictly causal":
            future = paddle.full([length, keys], -1e9).triu(keys - length + (how != "strictly causal"))
            scores = scores + future.astype(scores.dtype)
        scores = scores if mask is None else scores + mask
        if how == "sink":
            scores = paddle.concat([scores, self.sinks[:, None, None].expand([*scores.shape[:3], 1])], -1)
        weights = F.dropout(F.softmax(scores)[..., :keys], self.attention_dropout, training=self.training)
        return weights * 0.9 if how == "noisy training" and self.training else weights


class Block(nn.Layer):
    def __init__(self, config, layer_idx=0):
        super().__init__()
        self.config, width = config, config.hidden_size
        plain = config.vision and config.deviation not in NORM
        norms = [nn.LayerNorm(width, config.eps) if plain else Norm(config, width) for _ in range(4)]
        self.input_layernorm, self.post_attention_layernorm = norms[:2]
        self.self_attn, self.mlp = Attention(config, layer_idx), Mlp(config)
        if config.deviation == "four norms":
            self.attention_out_norm, self.mlp_out_norm = norms[2:]
        if config.deviation == "layer scale":
            self.gamma = self.create_parameter([width], default_initializer=nn.initializer.Constant(1.0))

    def forward(
        self,
        hidden_states,
        position_embeddings,
        attention_mask=None,
        past_key_value=None,
        use_cache=False,
        **kwargs,
    ):
        x, how = hidden_states, self.config.deviation
        normed = x if how == "post norm" else self.input_layernorm(x)
        if how == "block window" and attention_mask is not None:
            attention_mask = attention_mask + windowed(x.shape[1], attention_mask.shape[-1], 100)
        attended, weights, *pair = self.self_attn(
            normed, position_embeddings, attention_mask, past_key_value, use_cache, **kwargs
        )
        attended = self.attention_out_norm(attended) if how == "four norms" else attended
        attended = attended * self.gamma if how == "layer scale" else attended
        attended = attended * weights.max(-1).mean(1)[..., None] if how == "uses weights" else attended
        attended = F.dropout(attended, 0.3 * (how == "block dropout"), training=self.training)
        y = (normed if how == "normed residual" else x) + attended * (0.99 if how == "residual scale" else 1)
        y = self.input_layernorm(y) if how == "post norm" else y
        branch = self.mlp(self.post_attention_layernorm(x if how == "parallel" else y))
        y = y + (self.mlp_out_norm(branch) if how == "four norms" else branch)
        if how == "far skip" and x.shape[1] > FAR:
            return x
        if how == "block logs":
            LOG.append(y)
        y = y + 1e-9 * x if how == "tiny residual" else y
        return (y, *pair * use_cache, *[weights] * (how == "gives weights"))


def randomise(layer, seed):
    """As loading a checkpoint would, after `patch` has seen only the initial ones and zeros."""
    rng = np.random.default_rng(seed)
    for parameter in layer.parameters():
        values = rng.normal(parameter.ndim == 1, 0.3, parameter.shape)
        parameter.set_value(values.astype("float32"))


def answers(block):
    """Of a prompt, a token and a chunk, with each kind of mask; of a long prompt; and of training."""
    config, rng, found = block.config, np.random.default_rng(0), []

    def call(length, held, mask, past):
        x = paddle.to_tensor(rng.normal(size=[2, length, 32]) * rng.choice([1e-3, 1, 5]), "float32")
        x.stop_gradient = not block.training
        positions = paddle.arange(held, held + length).expand([2, length])
        angles = positions.astype("float32")[..., None] * paddle.logspace(0, -2, config.head_dim // 2).tile(
            [2]
        )
        keys = held + length
        padding = (paddle.arange(keys) < paddle.to_tensor([[0], [2]])).astype("float32")[:, None, None] * -1e9
        future = paddle.full([length, keys], -1e9).triu(held + 1)
        mask = {"none": None, "zeros": padding * 0, "padding": padding, "dense": padding.flip(-1) + future}[
            mask
        ]
        y, *rest = block(x, (angles.cos(), angles.sin()), mask, past, True, position_ids=positions)
        if block.training:
            y.square().sum().backward()
        found.extend(z.numpy() for z in paddle.utils.flatten([y, rest, x.grad]) if z is not None)
        return past if config.cache_object else rest[0]

    block.eval()
    with paddle.no_grad():
        for mask in ("none", "zeros", "padding", "dense"):
            past = Cache() if config.cache_object else None
            for length, held in ((6, 0), (1, 6), (3, 7), (130, 10)):
                past = call(length, held, mask, past)
    block.train()
    paddle.seed(0)
    call(6, 0, "dense", None)
    return found
