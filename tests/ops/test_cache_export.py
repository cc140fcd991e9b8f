"""A cache's lengths live in Python, so a static graph would freeze them."""

import paddle
import pytest
from paddle.static import InputSpec

from paddle_fusion.nn import KVCache, PagedKVCache


def paged(cache, x):
    with cache.append({0: 2}) as batch:
        return cache.attend(0, batch, x[0], x[0], x[0])


def appended(cache, x):
    cache.append(x, x)
    return cache.attend(x)


USES = {
    "attend_qkv": lambda cache, x: cache.attend_qkv(x.flatten(2).tile([1, 1, 3]), num_heads=1),
    "append_qkv": lambda cache, x: cache.append_qkv(x.flatten(2).tile([1, 1, 3]), num_heads=1),
    "append": appended,
    "attend": lambda cache, x: cache.attend(x),
    "keys": lambda cache, x: x + cache.keys.sum(),
    "new": lambda cache, x: appended(KVCache(1, 1, 8), x),
    "reorder": lambda cache, x: cache.reorder([0]) or x,
    "paged": paged,
    "paged-release": lambda cache, x: cache.release(0) or x,
    "paged-new": lambda cache, x: paged(PagedKVCache(1, 1, 8, num_pages=2), x),
}


class Model(paddle.nn.Layer):
    def __init__(self, use):
        super().__init__()
        self.use, self.cache = (
            USES[use],
            PagedKVCache(1, 1, 8, num_pages=2) if "paged" in use else KVCache(1, 1, 8),
        )

    def forward(self, x):
        return self.use(self.cache, x)


@pytest.mark.parametrize("use", USES)
def test_exporting_a_cache_names_the_cause(use, tmp_path):
    with pytest.raises(TypeError, match=r"KVCache keeps its lengths in Python, so it cannot be exported"):
        paddle.jit.save(Model(use), str(tmp_path / "model"), [InputSpec([1, 2, 1, 8])])


@pytest.mark.parametrize("use", ["append", "paged"])
def test_the_default_mode_of_to_static_still_runs_a_cache(cpu_only, use):
    static, eager = paddle.jit.to_static(Model(use)), Model(use)
    for step in range(3):
        x = paddle.sin(paddle.arange(16.0) * (step + 1)).reshape([1, 2, 1, 8])
        assert static(x).tolist() == eager(x).tolist()
