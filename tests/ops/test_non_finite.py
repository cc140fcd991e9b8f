"""NaN and infinity reach the outputs that they reach in the reference, and no others."""

import numpy as np
import pytest

import paddle_fusion as pf
from paddle_fusion.native import loader
from paddle_fusion.testing.cases import DTYPES
from paddle_fusion.testing.spec import Input
from paddle_fusion.testing.verify import to_array, verify
from tests.ops.helpers import BY_NAME, randn, tensor

POISONED = {
    "rms_norm-width-17": ("x", "weight"),
    "add_layer_norm-width-17": ("residual", "bias"),
    "swiglu-width-17": ("x", "y"),
    "geglu-width-17": ("x",),
    **{f"bias_act-{name}": ("x",) for name in ("gelu", "quick_gelu", "relu")},
    "rope-halves-size-72": ("q", "sin"),
    "rope-pairs-10-of-17": ("k",),
    "attention-size-17": ("q", "k", "v"),
    "attention-model": ("k",),
    "attention-model-causal": ("q", "k"),
    "attention-model-padded": ("k",),
    "attention-model-bias": ("mask",),
    "attention-decode-size-72": ("q", "k", "v"),
    "attention_varlen-model": ("q", "k", "v"),
    "masked_softmax-bool": ("x",),
    "masked_softmax-model": ("x", "mask"),
    "repetition_penalty-rank-1": ("logits",),
    "linear_cross_entropy-none-ignored": ("hidden",),
}


def poisoned(case, name, value):
    """The case with `value` in two elements of one tensor: one mid-row, and the last."""
    spec = case.tensors[name]

    def draw(random):
        x = spec.draw(random)
        x.flat[[x.size // 3 + 1, -1]] = value
        return x

    return case._replace(tensors=case.tensors | {name: Input(draw, spec.dtype)})


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("name", "argument"), [(name, x) for name in POISONED for x in POISONED[name]])
def test_as_in_the_reference(cpu_only, backend, name, argument, value, request):
    case = poisoned(BY_NAME[name], argument, value)
    for isa in loader.supported_isas() if backend == "cpu" else [None]:
        if isa:
            request.getfixturevalue("set_isa")(isa)
        for dtype in DTYPES:
            assert verify(case, dtype).faults == (), (isa, dtype)


@pytest.mark.parametrize("operator", [pf.rms_norm, pf.layer_norm, pf.swiglu, pf.bias_act, pf.masked_softmax])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_overflowed_incoming_gradient_stays_visible_in_its_own_row(operator, value):
    """Loss scaling relies on this."""
    x = randn(3, 34, trainable=True)
    y = operator(x)
    incoming = np.ones(y.shape)
    incoming[1, 5] = value
    y.backward(tensor(incoming))
    assert np.isfinite(to_array(x.grad)).all(1).tolist() == [True, False, True]
