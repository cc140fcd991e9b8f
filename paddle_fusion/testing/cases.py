"""The one list of cases behind the tests, `check` and `bench`.

`CASES` are small enough for a float64 reference. Those whose label starts with "model" have the shapes
and options that vendor kernels accept. `BENCHMARKS` have the sizes of real work.

Imports only NumPy, so that a harness without Paddle can load this file by path.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

Random = np.random.Generator
DTYPES = ("float32", "bfloat16", "float16")


class Input(NamedTuple):
    """A recipe for one tensor. Without a dtype, it takes the one in which the case runs."""

    draw: Callable[[Random], Any]
    dtype: str | None = None
    trainable: bool = False


class Case(NamedTuple):
    """One call. Tensors and options go by the operator's own argument names."""

    operator: str
    label: str
    tensors: dict[str, Input]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.operator}-{self.label}"

    @property
    def model_like(self) -> bool:
        return self.label.startswith("model")

    @property
    def trainable(self) -> list[str]:
        return [name for name, spec in self.tensors.items() if spec.trainable]

    def arrays(self) -> dict[str, Any]:
        """The same values on every call, not yet rounded to their dtypes."""
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        return {name: np.asarray(spec.draw(random)) for name, spec in self.tensors.items()}


def case(operator: str, label: str, **arguments: Any) -> Case:
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Input)}
    return Case(operator, label, tensors, {name: x for name, x in arguments.items() if name not in tensors})


def normal(
    *shape: int, mean: float = 0.0, spread: float = 1.0, dtype: str | None = None, trainable: bool = True
) -> Input:
    return Input(lambda random: mean + spread * random.standard_normal(shape), dtype, trainable)


def weight(width: int, dtype: str | None = None) -> Input:
    return normal(width, mean=1.0, spread=0.3, dtype=dtype)


def fixed(values: Any, dtype: str | None = None) -> Input:
    return Input(lambda _: np.array(values, dtype), dtype)


def ids(*shape: int, below: int, least: int = 0, dtype: str = "int64") -> Input:
    return Input(lambda random: random.integers(least, below, shape).astype(dtype), dtype)


def keep(*shape: int, share: float = 0.7) -> Input:
    return Input(lambda random: random.random(shape) < share, "bool")


def additive(*shape: int, hidden: float = -math.inf, dtype: str | None = None) -> Input:
    return Input(
        lambda random: np.where(random.random(shape) < 0.7, random.normal(size=shape), hidden), dtype
    )


def padding(keys: int, *lengths: int) -> Input:
    """[B, 1, 1, K]: each sequence's first keys, or its last for a negative length."""
    rows = [np.arange(keys) < n if n >= 0 else np.arange(keys) >= keys + n for n in lengths]
    return fixed(np.array(rows)[:, None, None], "bool")


def tables(
    *shape: int, prefix: str = "", dtype: str | None = None, trainable: bool = False
) -> dict[str, Any]:
    """Tables with no symmetry, so that a kernel which reads half of one fails."""
    return {prefix + name: normal(*shape, dtype=dtype, trainable=trainable) for name in ("cos", "sin")}


def model_tables(rows: int, width: int, interleaved: bool = False, rank: int = 2) -> dict[str, Any]:
    angles = np.arange(rows)[:, None] * 10000.0 ** (-np.arange(0, width, 2) / width)
    angles = np.repeat(angles, 2, 1) if interleaved else np.tile(angles, 2)
    angles = angles[None, :, None] if rank == 4 else angles
    style = {"interleaved": True} if interleaved else {}
    return {"cos": fixed(np.cos(angles)), "sin": fixed(np.sin(angles)), **style}


def _norms() -> Iterator[Case]:
    for operator in ("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"):

        def norm(label: str, *shape: int, operator: str = operator, **changes: Any) -> Case:
            arguments = {"x": normal(*shape), "weight": weight(shape[-1])}
            arguments |= {"residual": normal(*shape)} if "add" in operator else {}
            arguments |= {"bias": normal(shape[-1])} if "layer" in operator else {}
            return case(operator, label, **arguments | changes)

        yield norm("model", 2, 8, 256)
        yield norm("model-one-token", 1, 1, 1024)
        yield norm("width-17", 3, 5, 17, eps=0.1)
        yield norm("width-1", 4, 1, eps=0.5)
        yield norm("rank-1", 100)
        yield norm("wide", 2, 4099)
        yield norm("many-rows", 1031, 72)
        absent: dict[str, Any] = dict.fromkeys(("weight", "bias") if "layer" in operator else ("weight",))
        yield norm("no-weight", 5, 33, **absent)
        yield norm("float32-weight", 4, 40, weight=weight(40, "float32"))
        yield norm("bfloat16-weight", 4, 40, weight=weight(40, "bfloat16"))
        yield norm("frozen-weight", 4, 40, weight=normal(40, trainable=False))
        yield norm("frozen-x", 4, 40, x=normal(4, 40, trainable=False))
        yield norm("squares-beyond-float16", 3, 64, x=normal(3, 64, spread=1000))
        yield norm("no-rows", 0, 8)
        yield norm("no-channels", 3, 0)
    yield case("rms_norm", "offset", x=normal(3, 24), weight=normal(24, spread=0.1), weight_offset=1.0)
    yield case("rms_norm", "offset-alone", x=normal(3, 24), weight_offset=0.5)
    yield case("layer_norm", "large-mean", x=normal(3, 200, mean=300), weight=weight(200))
    yield case("layer_norm", "bias-alone", x=normal(3, 24), bias=normal(24, dtype="float16"))
    yield case("add_rms_norm", "float32-residual", x=normal(3, 24), residual=normal(3, 24, dtype="float32"))


def _activations() -> Iterator[Case]:
    for operator in ("swiglu", "geglu"):
        yield case(operator, "model", x=normal(2, 8, 256), y=normal(2, 8, 256))
        yield case(operator, "model-merged", x=normal(2, 8, 512))
        yield case(operator, "width-17", x=normal(3, 17), y=normal(3, 17))
        yield case(operator, "merged-width-1", x=normal(5, 2))
        yield case(operator, "merged-rank-1", x=normal(70))
        yield case(operator, "many-rows", x=normal(515, 134))
        yield case(operator, "float32-up", x=normal(3, 20), y=normal(3, 20, dtype="float32"))
        yield case(operator, "frozen-gate", x=normal(3, 20, trainable=False), y=normal(3, 20))
        yield case(operator, "saturated", x=normal(4, 50, spread=100), y=normal(4, 50))
        yield case(operator, "no-rows", x=normal(0, 8))
        yield case(operator, "no-channels", x=normal(2, 0), y=normal(2, 0))
    yield case("geglu", "exact", x=normal(3, 70, spread=2), approximate="none")
    for name in ("gelu", "gelu_tanh", "quick_gelu", "silu", "relu"):
        yield case("bias_act", name, x=normal(2, 3, 37, spread=2), bias=normal(37), activation=name)
        yield case("bias_act", f"{name}-saturated", x=normal(4, 50, spread=100), activation=name)
    yield case("bias_act", "model", x=normal(2, 8, 256), bias=normal(256))
    yield case("bias_act", "many-rows", x=normal(1031, 40), bias=normal(40, dtype="float32"))
    yield case("bias_act", "no-rows", x=normal(0, 8), bias=normal(8))


def _rotations() -> Iterator[Case]:
    def rope(label: str, b: int, s: int, d: int, layout: str = "bshd", **rest: Any) -> Case:
        q, k = (normal(*({"b": b, "s": s, "h": h, "d": d}[axis] for axis in layout)) for h in (4, 2))
        return case("rope", label, **{"q": q, "k": k, "layout": layout} | rest)

    def merged(label: str, a: int, b: int, d: int, **rest: Any) -> Case:
        return case("rope_qkv", label, qkv=normal(a, b, 8 * d), num_heads=4, num_kv_heads=2, **rest)

    yield rope("model", 2, 16, 64, **model_tables(16, 64, rank=4))
    yield rope("model-equal-heads", 2, 16, 64, k=normal(2, 16, 4, 64), **model_tables(16, 64))
    yield rope("model-positions", 2, 8, 128, **model_tables(40, 128), position_ids=ids(2, 8, below=40))
    yield rope("model-decode", 1, 1, 128, **model_tables(40, 128), position_ids=fixed([[37]], "int64"))
    yield rope("model-interleaved", 2, 8, 64, **model_tables(12, 64, interleaved=True))
    yield rope("model-bhsd", 2, 8, 64, "bhsd", **model_tables(8, 64))
    yield rope("model-partial", 2, 8, 64, **model_tables(8, 32))
    for style, interleaved in (("halves", False), ("pairs", True)):
        yield rope(f"{style}-size-2", 2, 3, 2, **tables(3, 2), interleaved=interleaved)
        yield rope(f"{style}-size-72", 2, 5, 72, **tables(2, 7, 72), interleaved=interleaved)
        yield rope(f"{style}-10-of-17", 2, 5, 17, **tables(1, 5, 10), interleaved=interleaved)
        yield merged(f"{style}-groups", 2, 5, 20, **tables(6, 12), groups=2, interleaved=interleaved)
    yield rope("bhsd-rank-4", 2, 3, 80, "bhsd", **tables(2, 1, 5, 80))
    yield rope("sbhd-rank-4", 2, 3, 6, "sbhd", **tables(5, 2, 1, 6), position_ids=ids(2, 3, below=5))
    yield rope("sbhd-shared", 2, 3, 6, "sbhd", **tables(3, 1, 1, 6))
    yield rope("ids-rank-1", 2, 3, 8, **tables(2, 9, 8), position_ids=ids(3, below=9, dtype="int32"))
    yield rope("ids-shared", 3, 4, 8, **tables(2, 8), position_ids=ids(1, 4, below=2))
    yield rope("q-alone", 2, 3, 256, k=None, **tables(3, 256))
    yield rope("frozen-q", 2, 3, 8, q=normal(2, 3, 4, 8, trainable=False), **tables(3, 8))
    yield rope("float32-tables", 2, 3, 16, **tables(3, 16, dtype="float32"))
    yield rope("bfloat16-tables", 2, 3, 16, **tables(3, 16, dtype="bfloat16"))
    yield rope("trained-tables", 2, 3, 8, **tables(4, 6, trainable=True), position_ids=ids(2, 3, below=4))
    yield rope("many-tokens", 1, 301, 32, **tables(301, 32))
    yield rope("nothing-rotated", 2, 3, 4, **tables(3, 0))
    yield rope("no-tokens", 2, 0, 8, **tables(4, 8))
    yield rope("no-batch", 0, 3, 8, **tables(4, 8))
    yield merged("model", 2, 8, 64, **model_tables(20, 64), position_ids=ids(2, 8, below=20))
    yield merged("sbhd", 5, 2, 6, **tables(5, 1, 1, 6, dtype="float32"), layout="sbhd")
    yield merged("key-tables", 2, 3, 8, **tables(3, 8), **tables(4, 4, prefix="key_"))
    yield merged("trained-tables", 2, 3, 8, **tables(3, 8, trainable=True))
    yield merged("no-tokens", 2, 0, 8, **tables(3, 8))


def attention(label: str, b: int, s: int, k: int, heads: tuple[int, int], d: int, /, **rest: Any) -> Case:
    """b sequences of s queries and k keys, with (query, key) heads of size d."""
    sizes = {"q": (s, heads[0]), "k": (k, heads[1]), "v": (k, heads[1])}
    order = -1 if rest.get("layout") == "bhsd" else 1
    return case("attention", label, **{x: normal(b, *size[::order], d) for x, size in sizes.items()} | rest)


def _attentions() -> Iterator[Case]:
    yield attention("model", 2, 32, 32, (2, 2), 64)
    yield attention("model-causal", 2, 32, 32, (2, 2), 128, causal=True)
    yield attention("model-grouped", 1, 32, 32, (4, 2), 64, causal=True)
    yield attention("model-decode", 2, 1, 48, (4, 2), 128, causal=True)
    yield attention("model-chunk", 1, 16, 48, (2, 2), 64, causal=True)
    yield attention("model-padded", 2, 16, 16, (2, 2), 64, mask=padding(16, 16, 9))
    yield attention("model-bias", 2, 16, 16, (2, 2), 64, mask=normal(2, 1, 16, 16, trainable=False))
    yield attention("model-bhsd", 2, 16, 16, (2, 2), 64, layout="bhsd", scale=0.2)
    for size in (1, 17, 72, 80, 256):
        yield attention(f"size-{size}", 1, 19, 23, (2, 1), size)
        yield attention(f"decode-size-{size}", 1, 1, 70, (3, 1), size, return_lse=True)
    yield attention("size-300", 1, 5, 7, (1, 1), 300)
    yield attention("tiles", 1, 100, 300, (2, 2), 16, return_lse=True)
    yield attention("tiles-causal", 1, 100, 300, (4, 2), 8, causal=True)
    yield attention("tiles-exact", 1, 128, 128, (1, 1), 32, causal=True)
    yield attention("tiles-one-over", 1, 65, 257, (1, 1), 8, mask=keep(65, 257))
    yield attention("tiles-more-queries", 1, 200, 70, (2, 1), 8, causal=True, return_lse=True)
    yield attention("tiles-padded", 3, 70, 300, (2, 1), 8, mask=padding(300, 131, -40, 0))
    yield attention("tiles-window", 1, 150, 300, (2, 1), 8, window=(70, 5))
    yield attention("tiles-bias", 1, 70, 140, (2, 2), 8, mask=additive(2, 70, 140), causal=True)
    yield attention("blocks", 1, 131, 2050, (8, 1), 4, causal=True, window=(900, None), mask=keep(2050))
    yield attention("decode-long", 1, 1, 2051, (6, 2), 64, causal=True, return_lse=True)
    yield attention("decode-padded", 3, 1, 1100, (2, 1), 16, mask=padding(1100, 600, -3, 0))
    yield attention("decode-window", 1, 1, 700, (2, 2), 16, window=(300, 0), softcap=2.0, layout="bhsd")
    yield attention("decode-many-heads", 1, 1, 90, (34, 1), 8, mask=additive(34, 1, 90))
    yield attention("few-queries", 2, 3, 600, (4, 2), 16, causal=True)
    yield attention("one-key", 2, 5, 1, (2, 2), 8)
    yield attention("window-right", 1, 9, 12, (2, 2), 8, window=(None, 2))
    yield attention("window-self", 1, 12, 9, (2, 2), 8, window=(0, 0))
    yield attention("window-huge", 1, 9, 12, (2, 2), 8, window=(2**40, 2**40))
    yield attention("softcap", 2, 20, 20, (2, 1), 8, softcap=1.5, scale=1.0, mask=additive(20, 20))
    yield attention("scale-zero", 1, 5, 8, (2, 2), 8, scale=0.0)
    yield attention("scale-negative", 1, 20, 24, (2, 2), 8, scale=-0.5, causal=True)
    yield attention("large-scores", 1, 20, 40, (1, 1), 8, scale=30.0, causal=True)
    yield attention("blind-rows", 2, 20, 8, (2, 2), 8, mask=keep(2, 1, 20, 1, share=0.5), return_lse=True)
    yield attention("mask-per-head", 2, 6, 7, (4, 2), 8, mask=keep(2, 4, 6, 7, share=0.3), layout="bhsd")
    yield attention("mask-rank-0", 1, 3, 4, (1, 1), 8, mask=fixed(True, "bool"))
    yield attention(
        "mask-float32", 2, 6, 30, (2, 2), 8, mask=additive(2, 1, 1, 30, hidden=-1e9, dtype="float32")
    )
    yield attention("trained-mask", 2, 6, 7, (2, 2), 8, mask=normal(2, 6, 7), causal=True)
    yield attention("frozen-keys", 1, 6, 7, (2, 2), 8, k=normal(1, 7, 2, 8, trainable=False))
    yield attention("no-batch", 0, 3, 4, (2, 2), 8)
    yield attention("no-queries", 1, 0, 4, (2, 2), 8, causal=True)
    yield attention("no-keys", 1, 3, 0, (2, 2), 8, return_lse=True)
    yield attention("no-heads", 1, 3, 4, (0, 0), 8)
    yield attention("no-channels", 1, 3, 4, (2, 2), 0)


def packed(label: str, s: int, k: int, heads: tuple[int, int], d: int, *cuts: list[int], **rest: Any) -> Case:
    offsets = {f"cu_seqlens_{x}": fixed(at, "int32") for x, at in zip("qk", cuts, strict=False)}
    tensors = {"q": normal(s, heads[0], d), "k": normal(k, heads[1], d), "v": normal(k, heads[1], d)}
    return case("attention_varlen", label, **tensors | offsets | rest)


def _packed_attentions() -> Iterator[Case]:
    yield packed("model", 48, 48, (2, 2), 64, [0, 16, 48])
    yield packed("model-causal", 48, 48, (4, 2), 128, [0, 9, 30, 48], causal=True)
    yield packed("tiles", 230, 230, (2, 1), 72, [0, 1, 66, 66, 230], scale=0.2)
    yield packed(
        "unequal", 20, 150, (2, 2), 17, [0, 1, 8, 12, 12, 20], [0, 130, 133, 133, 140, 150], causal=True
    )
    yield packed("trailing-rows", 9, 9, (2, 2), 8, cu_seqlens_q=fixed([0, 0, 2, 6], "int64"))
    yield packed("no-sequences", 3, 3, (1, 1), 4, [0])
    yield packed("no-tokens", 0, 0, (1, 1), 4, [0, 0])
    yield packed("no-keys", 3, 0, (1, 1), 4, [0, 3], [0, 0])


def _softmaxes_and_penalties() -> Iterator[Case]:
    for operator in ("masked_softmax", "masked_softmax_"):
        yield case(operator, "model", x=normal(2, 2, 16, 16), mask=additive(2, 1, 16, 16), scale=0.125)
        yield case(operator, "bool", x=normal(2, 3, 17), mask=keep(3, 17), scale=-2.0)
        yield case(operator, "blind-rows", x=normal(9, 8), mask=keep(9, 1, share=0.5))
        yield case(operator, "wide", x=normal(4099, spread=30))
        yield case(operator, "rank-5", x=normal(2, 3, 2, 2, 5), mask=additive(2, 1, 2, 1, 5, dtype="float32"))
        yield case(operator, "many-rows", x=normal(1031, 40), mask=keep(40))
        yield case(operator, "trained-mask", x=normal(3, 4, 5), mask=normal(4, 5))
        yield case(operator, "no-rows", x=normal(0, 8))
    for operator in ("repetition_penalty", "repetition_penalty_"):
        for label, logits, history, penalty in (
            ("model", normal(2, 1000), ids(2, 30, below=1000), 1.3),
            ("repeats-and-padding", normal(3, 17), ids(3, 20, least=-9, below=9, dtype="int32"), 2.0),
            ("rank-1", normal(9), ids(4, below=9), 0.5),
            ("no-history", normal(2, 9), ids(2, 0, below=9), 2.0),
            ("no-batch", normal(0, 9), ids(0, 3, below=9), 2.0),
        ):
            yield case(operator, label, logits=logits, input_ids=history, penalty=penalty)


def loss(label: str, rows: tuple[int, ...], width: int, words: int, **rest: Any) -> Case:
    head = normal(width, words, spread=width**-0.5)
    tensors = {"hidden": normal(*rows, width), "weight": head, "labels": ids(*rows, below=words)}
    return case("linear_cross_entropy", label, **tensors | rest)


def _losses() -> Iterator[Case]:
    yield loss("model", (2, 8), 64, 1000)
    for reduction in ("mean", "sum", "none"):
        labels = fixed([[3, -100, 0], [16, 3, -100]], "int64")
        yield loss(f"{reduction}-ignored", (2, 3), 5, 17, labels=labels, reduction=reduction)
    yield loss("ignore-a-word", (20,), 7, 3, labels=ids(20, below=3, dtype="int32"), ignore_index=1)
    yield loss("all-ignored", (2,), 4, 9, labels=fixed([-100, -100], "int64"))
    yield loss("one-word", (3,), 4, 1)
    yield loss("many-words", (5,), 8, 9001, reduction="none")
    yield loss("many-rows", (1031,), 17, 70, reduction="sum")
    yield loss("large-logits", (6,), 8, 50, hidden=normal(6, 8, spread=100), reduction="none")
    yield loss("float32-weight", (6,), 8, 50, weight=normal(8, 50, dtype="float32"))
    yield loss("frozen-weight", (6,), 8, 50, weight=normal(8, 50, trainable=False))
    yield loss("frozen-hidden", (6,), 8, 50, hidden=normal(6, 8, trainable=False))
    yield loss("no-rows", (0,), 8, 50)
    yield loss("no-rows-none", (2, 0), 8, 50, reduction="none")


CASES = [
    *_norms(),
    *_activations(),
    *_rotations(),
    *_attentions(),
    *_packed_attentions(),
    *_softmaxes_and_penalties(),
    *_losses(),
]

_HIDDEN, _MLP = normal(1024, 1536), normal(1024, 4864)
BENCHMARKS = [
    case("rms_norm", "1024x1536", x=_HIDDEN, weight=weight(1536)),
    case("rms_norm", "one-token", x=normal(1, 1, 1536), weight=weight(1536)),
    case("add_rms_norm", "1024x1536", x=_HIDDEN, residual=_HIDDEN, weight=weight(1536)),
    case("layer_norm", "1024x1536", x=_HIDDEN, weight=weight(1536), bias=normal(1536)),
    case("swiglu", "1024x4864", x=_MLP, y=_MLP),
    case("geglu", "1024x4864", x=_MLP, y=_MLP),
    case("bias_act", "1024x4864", x=_MLP, bias=normal(4864)),
    case(
        "rope",
        "1024x12/2x128",
        q=normal(1, 1024, 12, 128),
        k=normal(1, 1024, 2, 128),
        **model_tables(1024, 128),
    ),
    attention("1024x12x64", 1, 1024, 1024, (12, 12), 64),
    attention("causal-1024x12/2x128", 1, 1024, 1024, (12, 2), 128, causal=True),
    attention("decode-2048x12/2x128", 1, 1, 2048, (12, 2), 128),
    case("masked_softmax", "12x512x512", x=normal(1, 12, 512, 512), mask=additive(1, 1, 512, 512)),
    loss("256x576x16384", (256,), 576, 16384),
]
