"""The rule by which a Python name is pinned."""

from tests.native.signatures import documented, is_promised


def test_only_names_that_a_page_shows_as_code_are_promised():
    pages = [
        documented("`pf.rope(q)` is in prose.\n```python\nKVCache(1).append(k)\n```"),
        documented("`reset`"),
    ]
    promised = ["rope", "nn.KVCache", "nn.KVCache.append", "nn.KVCache.forward"]
    for name in [*promised, "prose", "nn.KVCache.reset", "nn.Other.append", "nn.Other.forward"]:
        assert is_promised(f"paddle_fusion.{name}", pages) == (name in promised)
