"""The benchmark workloads, on the same inputs in our operators, plain Paddle, PyTorch and ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import paddle
import torch
from onnx import TensorProto, helper

import paddle_fusion as pf
from paddle_fusion.testing.operators.attention import plain_attention
from paddle_fusion.testing.operators.norm import plain_rms_norm
from paddle_fusion.testing.operators.rope import plain_rope

OURS, PLAIN_PADDLE, EAGER, COMPILED, ONNX = "Ours", "Plain Paddle", "PyTorch", "torch.compile", "ONNX Runtime"
PEERS = (PLAIN_PADDLE, EAGER, COMPILED, ONNX)

Function = Callable[..., Any]


@dataclass
class Workload:
    name: str
    arrays: list[np.ndarray]
    ours: Function
    plain: Function
    torch: Function
    onnx: Callable[[int], Callable[[], Any]] | None = None  # given the threads
    copied: int = 1  # how many of the arrays the yardstick clones
    differentiated: int = 0  # how many of them get gradients in training
    flops: float = 0
    # PyTorch's attention gets its own favourite layout, and its answer is turned back untimed.
    torch_axes: tuple[int, ...] = field(default=())

    def paddle_inputs(self, dtype: str = "float32") -> list[paddle.Tensor]:
        return [paddle.to_tensor(array).astype(dtype) for array in self.arrays]

    def torch_inputs(self) -> list[Any]:
        arrays = [array.transpose(self.torch_axes) if self.torch_axes else array for array in self.arrays]
        return [torch.tensor(np.ascontiguousarray(array)) for array in arrays]

    def compiled(self) -> Function:
        torch.compiler.reset()  # its kernels have the thread count built in
        return torch.compile(self.torch, dynamic=False)

    def check_agreement(self, results: dict[str, Any]) -> None:
        """Raises unless every contender's first output is ours."""
        expected = first_of(results[OURS]).numpy()
        for name, result in results.items():
            found = first_of(result)
            found = found.detach().numpy() if hasattr(found, "detach") else found
            if self.torch_axes and name in (EAGER, COMPILED):
                found = found.transpose(self.torch_axes)
            np.testing.assert_allclose(found.reshape(expected.shape), expected, 1e-3, 1e-3, err_msg=name)


def first_of(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


def normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def onnx_graph(nodes: list[Any], feeds: dict[str, np.ndarray]) -> Callable[[int], Callable[[], Any]]:
    """A maker of sessions that run `nodes`. Their outputs are those named out*."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    names = [name for node in nodes for name in node.output if name.startswith("out")]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "peer", inputs, outputs), opset_imports=opsets, ir_version=10
    )

    def session(threads: int) -> Callable[[], Any]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        runner = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return lambda: runner.run(None, feeds)

    return session


def rms_norm(tokens: int, width: int = 1536) -> Workload:
    x, weight = arrays = normal((tokens, width), (width,))
    node = helper.make_node("RMSNormalization", ["x", "weight"], ["out"], epsilon=1e-6)
    return Workload(
        f"RMSNorm [{tokens}, {width}]",
        arrays,
        pf.rms_norm,
        plain_rms_norm,
        lambda x, weight: torch.nn.functional.rms_norm(x, (width,), weight, 1e-6),
        onnx_graph([node], {"x": x, "weight": weight}),
        differentiated=2,
    )


def rope(tokens: int) -> Workload:
    q, k, angles = normal((1, tokens, 12, 128), (1, tokens, 2, 128), (tokens, 64))
    cos, sin = np.cos(angles), np.sin(angles)

    def in_torch(q: Any, k: Any, cos: Any, sin: Any) -> list[Any]:
        return [x * cos[:, None] + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin[:, None] for x in (q, k)]

    nodes = [
        helper.make_node("RotaryEmbedding", [name, "cos", "sin"], [f"out_{name}"], num_heads=heads)
        for name, heads in (("q", 12), ("k", 2))
    ]
    feeds = {"q": q.reshape(1, tokens, -1), "k": k.reshape(1, tokens, -1), "cos": cos[None], "sin": sin[None]}
    arrays = [q, k, np.tile(cos, 2), np.tile(sin, 2)]
    name = f"RoPE, {tokens} tokens, 12/2 x 128"
    return Workload(name, arrays, pf.rope, plain_rope, in_torch, onnx_graph(nodes, feeds), 2, 2)


def swiglu(tokens: int, width: int = 4864) -> Workload:
    x, y = arrays = normal((tokens, width), (tokens, width))
    nodes = [
        helper.make_node("QuickGelu", ["x"], ["gate"], domain="com.microsoft", alpha=1.0),  # its fused SiLU
        helper.make_node("Mul", ["gate", "y"], ["out"]),
    ]
    return Workload(
        f"SwiGLU, two [{tokens}, {width}]",
        arrays,
        pf.swiglu,
        paddle.incubate.nn.functional.swiglu,
        lambda x, y: torch.nn.functional.silu(x) * y,
        onnx_graph(nodes, {"x": x, "y": y}),
        differentiated=2,
    )


def attention(
    queries: int, keys: int, heads: int, kv_heads: int, size: int, causal: bool = False
) -> Workload:
    q, k, v = arrays = normal((1, queries, heads, size), *[(1, keys, kv_heads, size)] * 2)
    # MultiHeadAttention has no grouped heads, so it gets K and V repeated beforehand, untimed.
    k, v = (x.repeat(heads // kv_heads, axis=2) for x in (k, v))
    k, v = (
        np.ascontiguousarray(x.transpose(0, 2, 1, 3)) if queries == 1 else x.reshape(1, keys, -1)
        for x in (k, v)
    )
    node = helper.make_node(
        "MultiHeadAttention",
        ["q", "k", "v"],
        ["out"],
        domain="com.microsoft",
        num_heads=heads,
        unidirectional=int(causal),
    )
    kind = "Decode attention" if queries == 1 else "Causal attention" if causal else "Attention"
    shown_heads = heads if heads == kv_heads else f"{heads}/{kv_heads}"
    return Workload(
        f"{kind}, {keys} keys, {shown_heads} x {size}",
        arrays,
        partial(pf.attention, causal=causal),
        lambda q, k, v: plain_attention(q, k, v, causal),
        lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=heads != kv_heads
        ),
        onnx_graph([node], {"q": q.reshape(1, queries, -1), "k": k, "v": v}),
        differentiated=3,
        flops=4 * heads * size * queries * ((keys + 1) / 2 if causal else keys),
        torch_axes=(0, 2, 1, 3),
    )
