"""Hand-written attention masks, and the methods that build them."""

from functools import cache, partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base.framework import EagerParamBase

import paddle_fusion as pf
from tests.integrations.handwritten.layers import (
    WIDTH,
    Attention,
    Block,
    CachingAttention,
    Mlp,
    assert_same_call,
    normal,
    rows,
    same_when_patched,
)


@same_when_patched
def test_a_padding_mask_is_not_causal():
    class Stack(nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = nn.LayerList([Block()])

        def _update_causal_mask(self, keep):
            return (1 - keep[:, None, None, :]) * paddle.finfo(paddle.float32).min

        def forward(self, x, keep):
            return self.layers[0](x, self._update_causal_mask(keep), use_cache=False)[0]

    return Stack(), lambda model: model(rows(), paddle.to_tensor([[1.0, 1, 1, 1, 1], [1, 1, 1, 0, 0]]))


@same_when_patched
def test_a_mask_has_more_queries_than_keys():
    class Stack(nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = nn.LayerList([Mlp()])

        def _prepare_decoder_attention_mask(self):
            return normal(2, 1, 5, 3)

    return Stack(), lambda model: model._prepare_decoder_attention_mask()


@same_when_patched
def test_a_padded_mask_is_wider_than_the_keys():
    class Causal(Attention):
        def forward(self, x, attention_mask):
            q, k, v = self.heads(x)
            later = paddle.full([x.shape[1], x.shape[1]], -1e9).triu(1)
            return self.attend(q, k, v, attention_mask[:, :, :, : k.shape[2]] + later)

    mask = paddle.zeros([2, 1, 1, 6])
    mask[1, ..., 0] = -1e9
    return Causal(), lambda model: model(rows(), mask)


@same_when_patched
def test_the_mask_maker_is_no_method():
    class Stack(nn.Layer):
        _update_causal_mask = partial(paddle.full, fill_value=1.0)

        def __init__(self):
            super().__init__()
            self.layers = nn.LayerList([Mlp()])

    return Stack(), lambda model: model._update_causal_mask([2])


@same_when_patched
def test_the_mask_of_an_empty_batch():
    class Stack(nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = nn.LayerList([Mlp()])

        def _update_causal_mask(self):
            return paddle.zeros([0, 1, 5, 5])

    return Stack(), lambda model: paddle.to_tensor(list(model._update_causal_mask().shape), "float32")


def test_a_memoised_mask_maker_keeps_its_methods():
    class Stack(nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = nn.LayerList([Block()])

        @cache  # noqa: B019
        def _update_causal_mask(self, length):
            return paddle.full([1, 1, length, length], -1e9).triu(1)

    pf.patch(stack := Stack(), verbose=False)
    stack._update_causal_mask(5)
    assert stack._update_causal_mask.cache_info().currsize == 1


def test_a_causal_mask_that_large_scores_overcome():
    assert_same_call(CachingAttention(causal=True, fill=-1e4), rows() * 100)


def test_a_mask_that_outweighs_the_causal_one():
    assert_same_call(CachingAttention(causal=True), rows(), paddle.full([2, 1, 5, 5], 2e9).triu(1))


def test_a_float64_mask():
    mask = np.zeros([2, 1, 5, 5])
    mask[1, :, :2] = np.finfo("float64").min
    assert_same_call(CachingAttention(), rows(), paddle.to_tensor(mask))


def from_a_triangle(n):
    return paddle.ones([n, 33]).tril()[:, 32:]


def from_a_concatenation(n):
    return paddle.concat([paddle.zeros([n, 32]), paddle.ones([n, 1])], 1).reshape([33, n])[:1]


@pytest.mark.parametrize("far", [from_a_triangle, from_a_concatenation])
def test_a_mask_with_an_edge_at_a_fixed_position(far):
    class HidesFarKeys(Attention):
        def forward(self, x):
            n = x.shape[1]
            hidden = paddle.ones([n, n]).triu(1) + far(n).reshape([1, n])
            return self.attend(*self.heads(x), hidden * -1e9)

    assert_same_call(HidesFarKeys(), normal(1, 48, WIDTH))


def test_a_mask_that_has_attributes_of_the_callers():
    mask = paddle.zeros([2, 1, 5, 5])
    mask.pattern = "local"
    assert_same_call(CachingAttention(), rows(), mask)


@same_when_patched
def test_code_catches_its_own_check_of_the_masks_width():
    class Trimming(Attention):
        def forward(self, x, attention_mask=None):
            q, k, v = self.heads(x)
            if attention_mask is None:
                return self.attend(q, k, v)
            try:
                if attention_mask.shape[-1] != k.shape[2]:
                    raise IndexError
            except IndexError:
                attention_mask = attention_mask[..., -k.shape[2] :]
            return self.attend(q, k, v, attention_mask)

    return Trimming(), lambda model: model(rows(), normal(2, 1, 5, 8))


@pytest.mark.parametrize(
    "is_learned", [lambda x: isinstance(x, EagerParamBase), lambda x: type(x) is not paddle.Tensor]
)
def test_a_learned_mask_is_told_by_its_class(is_learned):
    class Scaling(Attention):
        def forward(self, x, attention_mask):
            return self.attend(*self.heads(x), attention_mask * (5 if is_learned(attention_mask) else 1))

    assert_same_call(Scaling(), rows(), EagerParamBase.from_tensor(normal(2, 1, 5, 5)))
