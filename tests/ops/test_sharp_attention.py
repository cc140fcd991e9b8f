"""Attention whose scores are large, or whose weight falls on one key."""

import numpy as np
import pytest

import paddle_fusion as pf
from paddle_fusion.native import loader
from paddle_fusion.testing.cases import DTYPES
from paddle_fusion.testing.operators.attention import attention
from paddle_fusion.testing.reference import expect
from paddle_fusion.testing.verify import to_array
from tests.ops.helpers import randn, tensor


@pytest.mark.parametrize("isa", loader.supported_isas())
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries", "size"), [(1, 64), (3, 127), (70, 256)])
def test_a_lone_key_leaves_q_and_k_a_gradient_of_exactly_zero(set_isa, isa, dtype, queries, size):
    set_isa(isa)
    shapes = [(1, queries, 2, size), (1, 1, 1, size), (1, 1, 1, size)]
    q, k, v = (randn(*shape, seed=i, dtype=dtype, trainable=True) for i, shape in enumerate(shapes))
    with pf.use_backend("cpu"):
        pf.attention(q, k, v).backward(randn(*shapes[0], seed=3, dtype=dtype))
    assert not to_array(q.grad).any()
    assert not to_array(k.grad).any()
    assert to_array(v.grad).any()


@pytest.mark.parametrize("size", [127, 256])
@pytest.mark.parametrize(("queries", "keys"), [(1, 19), (8, 65), (31, 31), (65, 140)])
def test_the_error_follows_the_largest_score(backend, queries, keys, size):
    case = attention("unscaled", 1, queries, keys, (2, 1), size, scale=1.0)
    expected = expect(case, "float32", gradients=True)
    largest = np.abs(np.einsum("bqhd,bkgd->qhk", expected.inputs["q"], expected.inputs["k"])).max()
    inputs = {name: tensor(x, trainable=True) for name, x in expected.inputs.items()}
    output = pf.attention(**inputs, scale=1.0)
    output.backward(tensor(expected.incoming[0]))
    pairs = [(output, expected.outputs[0]), *((x.grad, expected.gradients[n]) for n, x in inputs.items())]
    for found, target in pairs:
        assert target.error(to_array(found)) <= 1e-6 * largest * np.abs(target.exact).max()
