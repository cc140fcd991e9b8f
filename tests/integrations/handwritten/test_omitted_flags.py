"""A flag that the caller omits, renames or passes by position still decides whether a pair is returned."""

from functools import partial, wraps

import paddle
import pytest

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
