"""The OpenVINO baselines. Converted models are kept in the user's cache."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from platformdirs import user_cache_path

from tools.benchmarks.matrix_units.tower_weights import Tower

# The weights, and the precision of inference.
MODES = {
    "int8 in groups of 128": ("int8", "f32"),
    "int8 weights, bfloat16": ("int8", "bf16"),
    "bfloat16": ("float32", "bf16"),
}


def _convert(model: Tower, tile: np.ndarray, folder: Path) -> None:
    import nncf
    import torch

    from tools.benchmarks.matrix_units.tower_pytorch import Encoder

    with torch.no_grad():
        converted = ov.convert_model(Encoder(model), example_input=torch.from_numpy(tile), input=tile.shape)
    ov.save_model(converted, folder / "float32.xml", compress_to_fp16=False)
    ov.save_model(nncf.compress_weights(converted), folder / "int8.xml", compress_to_fp16=False)


def _converted(model: Tower, tile: np.ndarray) -> Path:
    sources = [
        Path(__file__).with_name(name).read_text() for name in ("tower_pytorch.py", "tower_weights.py")
    ]
    key = repr(
        (model.folder, model.config["num_hidden_layers"], version("openvino"), version("nncf"), sources)
    )
    folder = user_cache_path("paddle_fusion") / "openvino" / hashlib.sha256(key.encode()).hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # so that none is ever half there
            _convert(model, tile, Path(scratch, "tower"))
            Path(scratch, "tower").rename(folder)
    return folder


def _infer(request: Any, tile: np.ndarray) -> np.ndarray:
    return request.infer([tile], share_inputs=True, share_outputs=True)[0]


def tower(threads: int, model: Tower, tile: np.ndarray) -> dict[str, Callable[[], object]]:
    core, folder = ov.Core(), _converted(model, tile)
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    has_bfloat16 &= "ONEDNN_MAX_CPU_ISA" not in os.environ
    contenders: dict[str, Callable[[], object]] = {}
    for mode, (weights, precision) in MODES.items():
        if precision == "bf16" and not has_bfloat16:
            continue
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,  # or it may take fewer threads than the others
            "INFERENCE_PRECISION_HINT": precision,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128,
        }
        compiled = core.compile_model(folder / f"{weights}.xml", "CPU", options)
        if (granted := compiled.get_property("INFERENCE_NUM_THREADS")) != threads:
            raise RuntimeError(f"OpenVINO took {granted} thread(s); expected {threads}")
        contenders[mode] = partial(_infer, compiled.create_infer_request(), tile)
    return contenders
