"""What a hand-written rotary layer may do, if its attention is to be fused."""

import contextlib
import copy
import dataclasses
import functools
import math
import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import paddle_fusion as pf
from tests.integrations.handwritten.layers import HEAD_DIM, PartlyTurned, Rotary, positions, rows
from tests.integrations.tiny import assert_close


@dataclasses.dataclass
class Config:
    width: int = 4 * HEAD_DIM
    rope_scaling: dict = dataclasses.field(default_factory=lambda: {"factor": 2.0, "short": [1, 2, 3, 4]})

    @property
    def head_dim(self):
        return self.width // 4

    def save(self):
        print(self)


def frequencies(config, device=None, seq_len=16, **unused):
    def stretch(factor):
        return (factor * max(seq_len, 16) / 16 - (factor - 1)) ** (dim / (dim - 2))

    dim = getattr(config, "head_dim", None) or 0
    base = 1e4 * stretch(config.rope_scaling.get("factor", 1.0))
    return 1.0 / base ** (paddle.arange(0, dim, 2, dtype="int64").astype(paddle.float32) / dim), 1.0


class Dynamic(nn.Layer):
    """As in Transformers 4.45."""

    def __init__(self):
        super().__init__()
        self.config, self.rope_init_fn, self.rope_kwargs = Config(), frequencies, {}
        self.rope_type, self.max_seq_len_cached = "dynamic", 16
        self.inv_freq, self.attention_scaling = frequencies(self.config)

    def update(self, position_ids, device):
        if (seq_len := int(paddle.max(position_ids)) + 1) > self.max_seq_len_cached:
            inv_freq, self.attention_scaling = self.rope_init_fn(
                self.config, device, seq_len=seq_len, **self.rope_kwargs
            )
            self.register_buffer("inv_freq", inv_freq, persistable=False)
            self.max_seq_len_cached = seq_len

    @paddle.no_grad()
    def forward(self, x, position_ids):
        if "dynamic" in self.rope_type:
            self.update(position_ids, device=x.place)
        if position_ids.ndim != 2:
            raise ValueError(f"expected a matrix, not {position_ids.shape}")
        with paddle.amp.auto_cast(enable=False):
            angles = position_ids[:, :, None].astype("float32") @ self.inv_freq[None, None]
            angles = paddle.concat((angles, angles), axis=-1)
        cos, sin = (y * self.attention_scaling for y in (angles.cos(), angles.sin()))
        return cos.astype(x.dtype), sin.astype(x.dtype)


class Linear(Dynamic):
    def forward(self, x, position_ids):
        return super().forward(x, position_ids=position_ids.astype("float32") / self.factor)

    @property
    def factor(self):
        return self.config.rope_scaling["factor"]


class Long(Dynamic):
    """As in Phi-3."""

    @staticmethod
    def magnitude(factor):
        return math.sqrt(1 + math.log(factor) / np.log(16).item())

    @paddle.amp.auto_cast(False)
    def forward(self, x, position_ids):
        factors = paddle.to_tensor(self.config.rope_scaling["short"], "float32", place=x.place)
        self.angles_cached = paddle.einsum("bs,d->bsd", position_ids.cast("float32"), self.inv_freq / factors)
        angles, gain = self.angles_cached.tile([1, 1, 2]), self.magnitude(self.config.rope_scaling["factor"])
        return paddle.cos(angles) * gain, paddle.sin(angles) * gain


class Annealed(Rotary):
    calls_cached = 0

    def forward(self, x, position_ids):
        self.calls_cached += 1
        return Rotary.forward(self, x, position_ids / self.calls_cached)


@pytest.mark.parametrize("rotary", [Dynamic, Linear, Long, Annealed])
def test_the_usual_rotary_layers_are_fused_and_keep_their_state(rotary):
    stock = PartlyTurned(rotary())
    layer = copy.deepcopy(stock)
    assert "" in pf.patch(layer, verbose=False).replaced
    assert layer.state_dict().keys() == stock.state_dict().keys()
    assert layer.rotary_emb._buffers.keys() == stock.rotary_emb._buffers.keys()
    for ids in (positions(), positions() * 20, positions()):
        with pf.record_backends() as served:
            assert_close(layer(rows(), ids).numpy(), stock(rows(), ids).numpy())
        assert any("attention" in name for name, _ in served)


def librarys_dynamic():
    from paddleformers.transformers.llama import configuration, modeling

    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    sizes = {"hidden_size": 4 * HEAD_DIM, "num_attention_heads": 4, "max_position_embeddings": 16}
    config = configuration.LlamaConfig(**sizes)
    config.rope_parameters = rope
    return modeling.LlamaRotaryEmbedding(config)


@pytest.mark.parametrize("rotary", [Dynamic, pytest.param(librarys_dynamic, marks=pytest.mark.integration)])
def test_frequencies_change_in_the_first_pass_of_a_recompute(rotary):
    def gradient(layer):
        recompute(layer, rows(), positions() * 20, use_reentrant=False).square().sum().backward()
        return layer.q_proj.weight.grad.numpy()

    stock = PartlyTurned(rotary())
    layer = copy.deepcopy(stock)
    assert "" in pf.patch(layer, verbose=False).replaced
    assert_close(gradient(layer), gradient(stock))


SEEN = []


def remember(*_):
    SEEN.append(1)


def advance(rotary):
    rotary.helper()


def measure(y):
    return y.shape[2]


@contextlib.contextmanager
def remembering():
    remember()
    yield


class Watched:
    @property
    def gain(self):
        remember()

    def __getitem__(self, key):
        remember()


class Remembering(nn.Layer):
    def forward(self):
        remember()


# The forward of a rotary layer, and the reason that the report gives.
DEEDS = {
    "SEEN.append(1)": "calls SEEN.append",
    "remember()": "calls SEEN.append",
    "self.helper()": "calls SEEN.append",
    "advance(self)": "calls SEEN.append",
    "self.parts.cos()": "calls SEEN.append",
    "self.watched.gain": "calls SEEN.append",
    "self.watched[0]": "calls SEEN.append",
    "getattr(self.parts.inner, 'gain')": "calls SEEN.append",
    "max([1, 2], key=remember)": "calls SEEN.append",
    "self.helpers[0]()": "calls self.helpers[0]",
    "append = SEEN.append; append(1)": "calls append",
    "self.later = SEEN.append; self.later(1)": "calls self.later",
    "self.cached = SEEN.append; self.cached(1)": "replaces its own cached",
    "self.sublayer()": "calls self.sublayer",
    "self.bound()": "calls self.bound",
    "self.memoised()": "calls self.memoised",
    "self.counts['calls']": "uses a defaultdict",
    "[y for y in self.iterator]": "uses a list_iterator",
    "seen = SEEN; seen += [1]": "may change a list",
    "self.config.width = 1": "stores a value elsewhere",
    "settings = self.config.rope_scaling; settings['factor'] = 1": "stores a value elsewhere",
    "self.config.rope_scaling.update(factor=1)": "calls self.config.rope_scaling.update",
    "setattr(self.config, 'width', 1)": "calls setattr",
    "self.__class__.calls = 1": "stores a value elsewhere",
    "self.__dict__": "reads __dict__",
    "self.to(dtype=x.dtype)": "calls self.to",
    "super().astype(x.dtype)": "calls super().astype",
    "self.convert('float16')": "calls self.convert",
    "__private = 1": "reads __private",
    "self.training = False": "assigns to its training",
    "self.inv_freq.scale_(2.0)": "calls self.inv_freq.scale_",
    "paddle.cos(self.inv_freq, out=self.inv_freq)": "may write to an argument",
    "paddle.rand([1])": "calls paddle.rand",
    "random.random()": "calls random",
    "global CALLS": "cannot be followed, Global",
    "alias = self": "hands itself on",
    "remember(*(), self)": "hands itself on",
    "remember(self)": "among unnamed arguments",
    "x.shape": "reads more of its input",
    "measure(x)": "reads more of its input",
    "measure(y=x)": "reads more of its input",
    "locals()": "calls locals",
}


@pytest.fixture(scope="module")
def deviating(tmp_path_factory):
    """One class for each deed. `patch` reads their source, so they need a file."""
    text = "".join(
        f"class Rotary{index}(Rotary):\n    def forward(self, x, position_ids):\n        {deed}\n"
        "        return super().forward(x, position_ids)\n"
        for index, deed in enumerate(DEEDS)
    )
    (path := tmp_path_factory.mktemp("rotary") / "deviating.py").write_text(text)
    exec(compile(text, str(path), "exec"), scope := globals() | {"random": random})
    return {deed: scope[f"Rotary{index}"] for index, deed in enumerate(DEEDS)}


@pytest.mark.parametrize("deed", DEEDS)
def test_a_rotary_layer_that_may_reach_further_is_neither_run_nor_fused(deed, deviating):
    rotary = deviating[deed]()
    rotary.config, rotary.watched, rotary.sublayer = Config(), Watched(), Remembering()
    rotary.helper, rotary.helpers, rotary.bound = lambda: remember(), [remember], Config().save
    rotary.parts, rotary.memoised = SimpleNamespace(cos=remember, inner=Watched()), functools.cache(remember)
    rotary.counts, rotary.iterator, rotary.cached = defaultdict(int), iter([1]), math.cos
    rotary.convert = rotary.to
    assert DEEDS[deed] in pf.patch(PartlyTurned(rotary), verbose=False).left[""]
    assert (SEEN, rotary.config, rotary.counts, list(rotary.iterator)) == ([], Config(), {}, [1])


def test_a_context_manager_as_a_decorator_is_not_skipped():
    class Decorated(Rotary):
        forward = remembering()(Rotary.forward)

    assert "rotary_emb" in pf.patch(PartlyTurned(Decorated()), verbose=False).left[""]
    assert SEEN == []


def test_a_helper_is_replaced_after_patching(monkeypatch):
    class Scaled(PartlyTurned):
        def turn(self, x, cos, sin):
            return super().turn(x, cos, sin) * self.config.gain

    def rescaling(self, position_ids, device):
        self.config.gain = 2.0

    stock = Scaled(Dynamic())
    stock.config, stock.rotary_emb.config.gain = stock.rotary_emb.config, 1.0
    layer = copy.deepcopy(stock)
    assert "" in pf.patch(layer, verbose=False).replaced
    monkeypatch.setattr(Dynamic, "update", rescaling)
    assert_close(layer(rows(), positions()).numpy(), stock(rows(), positions()).numpy())
