import numpy as np
import pytest

from paddle_fusion.testing.cases import CASES
from paddle_fusion.testing.verify import to_array, to_tensor

BY_NAME = {case.name: case for case in CASES}
EMPTY = tuple(f"no-{axis}" for axis in ("rows", "channels", "tokens", "batch", "queries", "keys", "heads"))
EMPTY += ("no-history", "nothing-rotated")


def over(cases):
    """Parametrises `case` over these cases or names."""
    cases = [BY_NAME[case] if isinstance(case, str) else case for case in cases]
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


def tensor(values, dtype="float32", trainable=False):
    x = to_tensor(np.asarray(values), dtype)
    x.stop_gradient = not trainable
    return x


def randn(*shape, seed=0, **options):
    return tensor(np.random.default_rng(seed).standard_normal(shape), **options)


def assert_close(x, expected, tolerance=1e-5):
    actual = to_array(x)
    expected = to_array(expected) if hasattr(expected, "stop_gradient") else np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def trains_a_constant(case):
    """Gradients of masks and rotary tables come from the `paddle` backend alone."""
    return not {"mask", "cos", "sin"}.isdisjoint(case.trainable)


def is_native(case, gradients):
    """Whether the `cpu` backend must serve this case."""
    if case.name == "attention-size-300" or case.label.startswith(EMPTY):
        return False
    inference_only = case.operator.startswith(("masked_softmax", "repetition_penalty"))
    return not (gradients and (trains_a_constant(case) or inference_only))


def every_other(x, dtype):
    return to_tensor(np.stack([x, x], -1), dtype)[..., 0]


def transposed(x, dtype):
    return to_tensor(x.T, dtype).transpose(list(range(x.ndim))[::-1])


def offset(x, dtype):
    return to_tensor(np.stack([x, x]), dtype)[1]
