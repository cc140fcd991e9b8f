"""A flag that the caller omits, renames or passes by position still decides whether a pair is returned."""

from functools import partial, wraps

import paddle
import pytest

import paddle_fusion as pf
from tests.integrations.handwritten.layers import Attention, Block, rows
from tests.integrations.test_results import assert_alike
from tests.integrations.tiny import patched


def attend(layer, x, use_cache=False, **kwargs):
    q, k, v = layer.heads(x)
    return layer.attend(q, k, v), ((k, v) if use_cache else None)


def caching_unless_told(forward):
    @wraps(forward)
    def wrapper(self, x, **kwargs):
        return forward(self, x, use_cache=True if kwargs.get("use_cache") is None else kwargs["use_cache"])

    return wrapper


def caching_by_default(forward):
    @wraps(forward)
    def wrapper(self, x, use_cache=True, **kwargs):
        return forward(self, x, use_cache=use_cache, **kwargs)

    return wrapper


class Flagged(Attention):
    def forward(self, x, use_cache=False):
        return attend(self, x, use_cache)


class Decorated(Attention):
    forward = caching_unless_told(Flagged.forward)


class NoneInside(Attention):
    def inner(self, x, use_cache=None):
        return attend(self, x, use_cache)

    @wraps(inner)
    def forward(self, x, **kwargs):
        return caching(self, x, **kwargs)


class Asking(Attention):
    def inner(self, x, attention_mask=None, use_cache=False):
        q, k, v = self.heads(x)
        return self.attend(q, k, v, attention_mask), ((k, v) if use_cache else None)

    @wraps(inner)
    def forward(self, x, **kwargs):
        return self.inner(x, kwargs.get("attention_mask"), "attention_mask" in kwargs)


class Open(Attention):
    @caching_by_default
    def forward(self, x, use_cache=False, **kwargs):
        return attend(self, x, use_cache)


caching = partial(attend, use_cache=True)


class WithPartial(Attention):
    def forward(self, x, **kwargs):
        return caching(self, x, **kwargs)


class PositionalOnly(Attention):
    def forward(self, x, use_cache=False, /, **kwargs):
        return attend(self, x, use_cache)


class HandingOn(Block):
    def __init__(self, attention=Open):
        super().__init__()
        self.attn = attention()

    def forward(self, x, **kwargs):
        attended, pair = self.attn(self.norm1(x), **kwargs)
        x = x + attended
        return x + self.mlp(self.norm2(x)), pair


class Renaming(HandingOn):
    def forward(self, x, return_dict=False):
        return super().forward(x, use_cache=return_dict)


CALLS = {
    "a decorator": (Decorated, ()),
    "a decorator over None": (NoneInside, ()),
    "a partial": (WithPartial, ()),
    "positional only": (PositionalOnly, (True,)),
    "a block over a decorator": (HandingOn, ()),
    "a block that renames": (partial(Renaming, Flagged), ()),
}


@pytest.mark.parametrize(("create", "flags"), CALLS.values(), ids=CALLS)
@paddle.no_grad()
def test_the_result_is_the_same(create, flags):
    layer = create()
    expected = layer(rows(), *flags)
    assert_alike(patched(layer)(rows(), *flags), expected)


@paddle.no_grad()
def test_a_decorator_tells_none_from_no_argument():
    layer, keywords = Asking(), {"attention_mask": None, "use_cache": False}
    expected = layer(rows(), **keywords)
    assert_alike(patched(layer)(rows(), **keywords), expected)


def test_a_decorated_forward_is_fused_when_it_gets_every_argument():
    layer = patched(Decorated())
    with pf.record_backends() as used:
        layer(rows(), use_cache=False)
    assert "attention" in str(used)
