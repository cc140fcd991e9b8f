"""Which backend must serve a case on each simulated device, stated apart from the backends' own limits."""

import math
from typing import NamedTuple

from paddle_fusion.testing import spec
from paddle_fusion.testing.inputs import keep, normal
from paddle_fusion.testing.operators.attention import attention

ALL, HALF = ("float32", "bfloat16", "float16"), ("bfloat16", "float16")


class Attention(NamedTuple):
    backend: str
    dtypes: tuple[str, ...]
    head_sizes: range = range(1, 2**20)
    masks: tuple[str, ...] = ("bool", "additive", "per head")
    any_scale: bool = False


FLASH_SIZES = range(8, 257, 8)
CUTLASS = Attention("memory_efficient", ALL, range(8, 2**20, 8), any_scale=True)
ATTENTION = {
    "npu": [Attention("npu", HALF, masks=("bool", "per head"))],
    "mlu": [Attention("mlu", ("float16",), range(8, 129, 8), masks=())],
    "gcu": [Attention("gcu", ("float16",), masks=("bool", "additive"))],
    "intel_hpu": [Attention("intel_hpu", ALL, any_scale=True)],
    "gpu": [Attention("incubate", HALF, FLASH_SIZES), CUTLASS],
    "v100": [CUTLASS._replace(dtypes=("float32", "float16"))],
    "rocm": [Attention("incubate", ("float16",), FLASH_SIZES)],
    "xpu": [Attention("incubate", ALL)],
    "metax_gpu": [Attention("metax_gpu", ALL)],
    "iluvatar_gpu": [Attention("iluvatar_gpu", HALF, range(1, 513), masks=())],
}
VENDOR = {name: "incubate" if name in ("gpu", "v100", "rocm", "xpu") else name for name in ATTENTION}
CUDA_KERNELS = ("gpu", "v100", "rocm", "metax_gpu", "iluvatar_gpu")
INFERENCE_ONLY = ("gcu", "intel_hpu")
HEAD_NORMS = {"q_norm", "k_norm"}


def dtypes_of(device):
    """An MLU has no bfloat16 sum, and nor has the CPU, so Paddle cannot add two such gradients."""
    return ("float32", "float16") if device == "mlu" else ALL


def _attends(kernel, case, arrays, dtype):
    options, size = case.options, arrays["q"].shape[-1]
    scale = options.get("scale", size**-0.5)
    if dtype not in kernel.dtypes or size not in kernel.head_sizes:
        return False
    if not (scale > 0 if kernel.any_scale else math.isclose(scale, size**-0.5)):
        return False
    if (mask := arrays.get("mask")) is not None:
        if mask.dtype != bool and case.tensors["mask"].dtype not in (None, dtype):
            return False
        needs = {"bool" if mask.dtype == bool else "additive"}
        needs |= {"per head"} if mask.ndim > 2 and mask.shape[-3] > 1 else set()
        return needs <= set(kernel.masks)
    if kernel.masks or case.operator == "attention_varlen":
        return True
    queries, keys = (arrays[name].shape[options.get("layout", "bshd").index("s")] for name in "qk")
    if any(reach is not None and reach < max(queries, keys) for reach in options.get("window", ())):
        return False
    return not options.get("causal") or queries == 1 or keys <= 2 * queries


def _linear_parts(case):
    x = case.tensors["x"]
    yield case._replace(operator="matmul")
    if "norm_weight" in case.tensors and "norm_bias" not in case.tensors:  # no vendor has a LayerNorm
        yield spec.case("rms_norm", "part", x=x, weight=case.tensors["norm_weight"])
    if case.options.get("activation") == "swiglu":
        yield spec.case("swiglu", "part", x=x)


def _cache_parts(case):
    arrays, arguments = case.arrays(), case.tensors | case.options
    length = arrays["past_k"].shape[1] if "past_k" in arrays else 0
    if case.operator == "cached_attention":
        q, (batch, tokens, num_heads, head_dim) = arguments["q"], arrays["q"].shape
        heads = (num_heads, arrays["past_k"].shape[2])
    else:
        (batch, tokens, width), heads = (
            arrays["qkv"].shape,
            (arguments["num_heads"], arguments["num_kv_heads"]),
        )
        head_dim, length = width // (heads[0] + 2 * heads[1]), length + tokens
        q = normal(batch, tokens, heads[0], head_dim, trainable=False)
    if arguments.keys() & HEAD_NORMS:
        yield spec.case("rms_norm", "part", x=q)
    if "cos" in arguments:
        rotary = {name: arguments[name] for name in ("cos", "sin", "interleaved") if name in arguments}
        yield spec.case("rope", "part", q=q, **rotary)
    if case.operator != "rope_append":
        names = ("mask", "causal", "scale", "window", "softcap")
        options = {"causal": True} | {name: arguments[name] for name in names if name in arguments}
        held = normal(batch, length, heads[1], head_dim, trainable=False)
        yield attention("part", batch, tokens, length, heads, head_dim, q=q, k=held, v=held, **options)


def _masked_attention(case, tokens, heads, head_dim):
    options = {name: case.options[name] for name in ("scale", "softcap") if name in case.options}
    q, held = (normal(1, tokens + i, count, head_dim, trainable=False) for i, count in enumerate(heads))
    q = q._replace(trainable=bool(case.trainable))
    mask = keep(1, 1, tokens, tokens + 1)
    return attention("part", 1, tokens, tokens, heads, head_dim, q=q, k=held, v=held, mask=mask, **options)


def _paged_parts(case):
    arrays = case.arrays()
    tokens, heads, head_dim = arrays["q"].shape
    yield _masked_attention(case, tokens, (heads, arrays["k_pages"].shape[1]), head_dim)


def _decoder_parts(case):
    heads, x = case.options["heads"], normal(2, 8, trainable=False)
    head_dim = case.arrays()["out"].shape[1] // heads[0]
    table = normal(2, case.options.get("rotated", head_dim), trainable=False)
    yield from (spec.case(operator, "part", x=x) for operator in ("matmul", "rms_norm", "swiglu"))
    yield spec.case("rope", "part", cos=table, interleaved=case.options.get("interleaved"))
    yield _masked_attention(case, 2, heads, head_dim)


def _experts_parts(case):
    x = case.tensors["x"]
    yield case._replace(operator="matmul")
    if case.options.get("activation", "swiglu") == "swiglu":
        yield spec.case("swiglu", "part", x=x)


def _normed_rope_parts(case):
    yield spec.case("rms_norm", "part", x=case.tensors["qkv"])
    yield case._replace(tensors={name: x for name, x in case.tensors.items() if name not in HEAD_NORMS})


# No accelerator has one kernel for these, so each part finds its own.
COMPOSED = dict.fromkeys(("linear", "normed_linear", "mlp"), _linear_parts)
COMPOSED |= dict.fromkeys(("rope_append", "cached_attention", "append_attention"), _cache_parts)
COMPOSED |= {"paged_attention": _paged_parts, "decoder_step": _decoder_parts, "moe_experts": _experts_parts}


def serving_backends(device, case, dtype, gradients):
    """As `Verdict.backends`: more than one only where a case makes several calls."""
    if case.operator in COMPOSED or case.tensors.keys() & HEAD_NORMS:
        if case.operator == "paged_attention" and case.tensors["k_pages"].dtype not in (None, dtype):
            dtype = "float32"
        parts = COMPOSED.get(case.operator, _normed_rope_parts)(case)
        return tuple(
            sorted({name for part in parts for name in serving_backends(device, part, dtype, gradients)})
        )
    arrays, options = case.arrays(), case.options
    trained = set(case.trainable if gradients else ())
    if (
        device not in VENDOR
        or any(x.size == 0 for x in arrays.values())
        or trained & {"cos", "sin", "mask"}
        or (trained and device in INFERENCE_ONLY)
    ):
        return ("paddle",)
    if case.operator.startswith("attention") and not options.keys() & {"softcap", "return_lse", "dropout"}:
        kernels = (kernel.backend for kernel in ATTENTION[device] if _attends(kernel, case, arrays, dtype))
        return (next(kernels, "paddle"),)
    if case.operator.startswith("rope"):
        style_fits = device in (*CUDA_KERNELS, "xpu") or not options.get("interleaved")
        widths = [arrays[name].shape[-1] for name in ("cos", "key_cos") if name in arrays]
        fits = {style_fits and (device != "npu" or width % 64 == 0) for width in widths}
        return tuple(sorted(VENDOR[device] if fit else "paddle" for fit in fits))
    if "rms_norm" in case.operator and device in CUDA_KERNELS and arrays["x"].shape[-1] > 12288:
        return ("paddle",)
    has_kernel = case.operator in ("rms_norm", "add_rms_norm") or (
        case.operator == "swiglu" and device != "mlu"
    )
    return (VENDOR[device] if has_kernel else "paddle",)
