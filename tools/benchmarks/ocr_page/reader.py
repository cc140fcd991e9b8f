"""Loads the PaddleOCR pipeline, and runs it on the benchmark's page."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

CROPS, NEW_TOKENS = 20, 75


class Layout:
    """Gives the boxes of two columns of paragraphs, of 144 to 300 image tokens each, in a mixed order."""

    batch_sampler = SimpleNamespace(batch_size=8)

    def __init__(self, crops: int) -> None:
        heights = np.linspace(130, 310, crops + 2)[1:-1] if crops < CROPS else np.linspace(130, 310, crops)
        self.boxes: list[dict[str, Any]] = []
        bottoms = [40, 40]
        for index, height in enumerate(np.random.default_rng(0).permutation(heights).astype(int).tolist()):
            left, top = 40 + 800 * (index % 2), bottoms[index % 2]
            bottoms[index % 2] += height + 20
            corners = [left, top, left + 750, top + height]
            self.boxes.append({"cls_id": 0, "label": "text", "score": 1.0, "coordinate": corners})
        self.page = np.random.default_rng(1).integers(0, 256, [max(bottoms), 1654, 3], "uint8")

    def __call__(self, images: list[Any], **_: Any) -> Iterator[dict[str, Any]]:
        return (
            {"input_path": None, "page_index": None, "boxes": list(map(dict, self.boxes))} for _ in images
        )


def load(folder: str, dtypes: dict[str, Any] | None, threads: int) -> tuple[Any, float]:
    """The pipeline, stock without `dtypes`, and the seconds from after the imports until it is ready."""
    from paddleocr import PaddleOCRVL
    from paddlex.inference.models.doc_vlm import modeling  # noqa: F401

    import paddle_fusion as pf

    pf.set_num_threads(threads)
    parts = {"use_layout_detection": False, "use_doc_orientation_classify": False, "use_doc_unwarping": False}
    create = partial(PaddleOCRVL, pipeline_version="v1", vl_rec_model_dir=folder, device="cpu", **parts)
    start = time.perf_counter()
    pipeline = create() if dtypes is None else pf.load(create, **dtypes, verbose=False)
    return pipeline, time.perf_counter() - start


def read(pipeline: Any, crops: int, new_tokens: int, **options: Any) -> float:
    """The seconds that a page takes."""
    layout = pipeline.paddlex_pipeline._pipeline.layout_det_model = Layout(crops)
    options |= {"use_layout_detection": True, "merge_layout_blocks": False, "max_new_tokens": new_tokens}
    start = time.perf_counter()
    (page,) = pipeline.predict(layout.page, **options)
    seconds = time.perf_counter() - start
    if (found := sum(bool(block.content) for block in page["parsing_res_list"])) != crops:
        raise RuntimeError(f"{found} crops have a text; expected {crops}")
    return seconds


def measure(
    folder: str, dtypes: dict[str, str] | None, threads: int, crops: int, new_tokens: int
) -> dict[str, float]:
    pipeline, ready = load(folder, dtypes, threads)
    read(pipeline, 1, 2, min_pixels=56 * 56, max_pixels=112 * 112)
    # Stock's worker thread would have one thread for its matmuls, so its best is with no queues.
    seconds = read(pipeline, crops, new_tokens, use_queues=dtypes is not None)
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    return {"ready": ready, "page": seconds * CROPS / crops, "peak": peak}
