import numpy as np
import pytest

from paddle_fusion.ops.flashmask import visible_keys
from tests.rotary.oracle import ids


@pytest.mark.parametrize(("causal", "count"), [(True, 1), (True, 2), (False, 2), (False, 4)])
@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (3, 7)])
def test_every_form_hides_its_runs_of_rows(causal, count, queries, keys):
    indices = np.random.default_rng(0).integers(0, queries + 1, (2, 2, keys, count))
    expected = np.ones((2, 4, queries, keys), bool)
    for batch, head, key in np.ndindex(2, 4, keys):
        column, (first, *rest) = expected[batch, head, :, key], indices[batch, head // 2, key]
        if causal:
            column[: max(key - (keys - queries), 0)] = False
            column[first : rest[0] if rest else None] = False
        elif count == 2:
            column[first:] = column[: rest[0]] = False
        else:
            column[first : rest[0]] = column[rest[1] : rest[2]] = False
    assert visible_keys(ids(indices, "int32"), queries, causal, 4).tolist() == expected.tolist()


@pytest.mark.parametrize("shape", [(1, 3), (1, 1, 3), (1, 1, 3, 1)])
def test_document_ends_in_every_rank(shape):
    visible = visible_keys(ids(np.reshape([2, 2, 3], shape)), 3, True)
    assert visible.tolist() == [[[[1, 0, 0], [1, 1, 0], [0, 0, 1]]]]


@pytest.mark.parametrize(
    ("shape", "causal", "message"),
    [((1, 1, 3, 4), True, "1 or 2 indices"), ((1, 3), False, "2 or 4 indices"), ((1, 3, 3), True, "divides")],
)
def test_bad_shapes_are_named(shape, causal, message):
    with pytest.raises(ValueError, match=message):
        visible_keys(ids(np.zeros(shape)), 3, causal, 4)
