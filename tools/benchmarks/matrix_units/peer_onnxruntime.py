"""The ONNX Runtime baselines, written with its fused operators so that no fusion can be missed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tools.benchmarks.matrix_units.tower_weights import Tower

MICROSOFT = "com.microsoft"
BLOCK = 128


def _quantized(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """int8 values, and a scale for each run along the last axis."""
    scales = np.maximum(np.abs(weight).max(-1, keepdims=True), 1e-30) / 127
    return np.rint(weight / scales).astype("int8"), scales.ravel()


class Graph:
    """The tower, with `product` as the operator of its linears."""

    def __init__(self, tower: Tower, weights: dict[str, np.ndarray], product: str) -> None:
        self.tower, self.weights, self.product = tower, weights, product
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def name(self, value: str | np.ndarray) -> str:
        if isinstance(value, str):
            return value
        self.constants.append(numpy_helper.from_array(value, f"constant{len(self.constants)}"))
        return str(self.constants[-1].name)

    def node(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        output = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, list(map(self.name, inputs)), [output], **attributes))
        return output

    def rearrange(self, x: str, before: list[int], order: list[int], after: list[int]) -> str:
        x = self.node("Transpose", self.node("Reshape", x, np.array(before)), perm=order)
        return self.node("Reshape", x, np.array(after))

    def linear(self, x: str, name: str) -> str:
        weight = self.weights[f"{name}.weight"]
        bias = self.weights.get(f"{name}.bias", np.zeros(len(weight), "float32"))
        if self.product == "DynamicQuantizeMatMul":
            values, scales = _quantized(weight)
            return self.node(self.product, x, values.T, scales, "", bias, domain=MICROSOFT)
        width, depth = weight.shape
        values, scales = _quantized(weight.reshape(width, -1, BLOCK))
        unsigned = values.view("uint8") ^ 128
        options = {"K": depth, "N": width, "bits": 8, "block_size": BLOCK, "accuracy_level": 4}
        return self.node(self.product, x, unsigned, scales, "", "", bias, domain=MICROSOFT, **options)

    def norm(self, x: str, name: str) -> str:
        scale, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.node("LayerNormalization", x, scale, bias, epsilon=self.tower.config["layer_norm_eps"])

    def layer(self, x: str, name: str) -> str:
        qkv, parts = self.linear(self.norm(x, f"{name}.norm1"), f"{name}.qkv"), [f"{name}.{p}" for p in "qkv"]
        self.nodes.append(helper.make_node("Split", [qkv], parts, axis=-1))
        heads = self.tower.config["num_attention_heads"]
        attended = self.node("MultiHeadAttention", *parts, num_heads=heads, domain=MICROSOFT)
        x = self.node("Add", x, self.linear(attended, f"{name}.out"))
        wide = self.node(
            "FastGelu", self.linear(self.norm(x, f"{name}.norm2"), f"{name}.up"), domain=MICROSOFT
        )
        return self.node("Add", x, self.linear(wide, f"{name}.down"))

    def serialized(self) -> bytes:
        side, patch, merge = self.tower.side, self.tower.config["patch_size"], self.tower.merge
        x = self.rearrange("pixels", [3, side, patch, side, patch], [1, 3, 0, 2, 4], [1, side**2, -1])
        x = self.node("Add", self.linear(x, "embed"), self.weights["positions.weight"][None])
        for index in range(self.tower.config["num_hidden_layers"]):
            x = self.layer(x, f"layers.{index}")
        merged = side // merge
        x = self.rearrange(self.norm(x, "norm"), [merged, merge, merged, -1], [0, 2, 1, 3], [merged**2, -1])
        tokens = helper.make_tensor_value_info(self.linear(x, "connector"), TensorProto.FLOAT, None)
        pixels = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, [3, side * patch, side * patch])
        graph = helper.make_graph(self.nodes, "tower", [pixels], [tokens], self.constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(MICROSOFT, 1)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString())


def _infer(session: Any, tile: np.ndarray) -> np.ndarray:
    return session.run(None, {"pixels": tile})[0]


def tower(threads: int, model: Tower, tile: np.ndarray) -> dict[str, Callable[[], object]]:
    options, weights = onnxruntime.SessionOptions(), model.weights()
    options.intra_op_num_threads = threads
    # Each session has its own threads, which would otherwise spin on into the other's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    contenders: dict[str, Callable[[], object]] = {}
    for product in ("DynamicQuantizeMatMul", "MatMulNBits"):
        graph = Graph(model, weights, product).serialized()
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        contenders[product] = partial(_infer, session, tile)
    return contenders
