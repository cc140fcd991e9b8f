"""Benchmarks PaddleX's document models, patched against unpatched, with the same thread count.

Widths are the real ones and weights are random. Needs the `paddlex` extra, Linux and about 12 GiB of memory.

The input is a whole page, not cut into crops. Prefill runs one layer of each kind, and each layer's time is
also extrapolated to the real depth. Decoding runs every text layer, on a random KV cache of a page's length.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

import paddle_fusion as pf
from paddle_fusion.testing.timing import interleaved
from tools.benchmarks.memory import peak_rise_mib
from tools.benchmarks.processes import in_new_process
from tools.benchmarks.tables import at_least, print_machine

os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"

IMAGE, VIDEO, VISION_START, PROMPT_TOKENS = 5, 6, 7, 13
WARM_UP = (4, 4)  # patches
NEW_TOKENS = 12


@dataclass(frozen=True)
class Family:
    name: str
    text: tuple[int, int, int, int, int]  # layers, hidden size, heads, FFN size, vocabulary
    vision_layers: tuple[int, ...]  # for each layer that is run, how many such the real model has
    vision: tuple[int, int]  # hidden size, FFN size
    target: float


OCR_VL = Family("PaddleOCR-VL", (18, 1024, 16, 3072, 103424), (27,), (1152, 4304), 3.5)
DOCBEE = Family("PP-DocBee", (28, 1536, 12, 8960, 151936), (32,), (1280, 5120), 3.5)
DOCBEE2 = Family("PP-DocBee2", (36, 2048, 16, 11008, 151936), (28, 4), (1280, 3420), 5)


@dataclass(frozen=True)
class Job:
    page: tuple[int, int]  # in patches
    shrink: int  # divides every width
    rounds: int
    threads: int


def modeling(name: str) -> Any:
    return import_module(f"paddlex.inference.models.doc_vlm.modeling.{name}")


def text_config(family: Family, text_layers: int, shrink: int) -> dict[str, Any]:
    _, hidden, heads, ffn, vocabulary = family.text
    head = 128 // shrink
    sections = [head // 8, 3 * head // 16, 3 * head // 16]
    return {
        "num_hidden_layers": text_layers,
        "hidden_size": hidden // shrink,
        "num_attention_heads": heads,
        "num_key_value_heads": 2,
        "intermediate_size": ffn // shrink,
        "vocab_size": vocabulary // shrink,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_start_token_id": VISION_START,
        "pad_token_id": 0,
        "eos_token_id": vocabulary,  # never reached
        "rope_scaling": {"type": "default", "rope_type": "default", "mrope_section": sections},
        "dtype": "float32",
    }


def ocr_vl_config(shrink: int, text_layers: int, vision_layers: int) -> dict[str, Any]:
    hidden, ffn = (size // shrink for size in OCR_VL.vision)
    tower = {"hidden_size": hidden, "intermediate_size": ffn, "num_attention_heads": max(16 // shrink, 1)}
    tower |= {"num_hidden_layers": vision_layers, "image_size": 384}
    return text_config(OCR_VL, text_layers, shrink) | {"head_dim": 128 // shrink, "vision_config": tower}


def construct(family: Family, text_layers: int, shrink: int, vision_layers: int) -> Layer:
    """`vision_layers` applies to PaddleOCR-VL alone."""
    if family == OCR_VL:
        settings = ocr_vl_config(shrink, text_layers, vision_layers)
        config = modeling("paddleocr_vl._config").PaddleOCRVLConfig(**settings)
        return modeling("paddleocr_vl").PaddleOCRVLForConditionalGeneration(config)
    text = text_config(family, text_layers, shrink)
    hidden, vision, vision_ffn = (size // shrink for size in (family.text[1], *family.vision))
    tower: dict[str, Any] = {"hidden_size": vision, "intermediate_size": vision_ffn}
    vision_heads = max(16 // shrink, 1)
    if family == DOCBEE:
        module = modeling("qwen2_vl")
        tower = {"depth": 1, "embed_dim": vision, "num_heads": vision_heads, "hidden_size": hidden}
        return module.PPDocBeeInference(module.Qwen2VLConfig(**text, vision_config=tower))
    module = modeling("qwen2_5_vl")
    module.PPDocBee2TransformerPretrainedModel.layer_idx = 0  # the layer whose output it adds to the last
    tower |= {"depth": 2, "fullatt_block_indexes": [1], "num_heads": vision_heads, "out_hidden_size": hidden}
    config = module.Qwen2_5_VLConfig(**text, tie_word_embeddings=True, vision_config=tower)
    return module.PPDocBee2Inference(config)


def build(family: Family, job: Job, text_layers: int = 1, vision_layers: int = 1) -> Layer:
    """Filled by repeating one random block, which is far quicker than Paddle's initialisers."""
    utilities = import_module("paddlex.inference.models.common.transformers.transformers.model_utils")
    logging.getLogger("paddlex").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    pf.set_num_threads(job.threads)
    with paddle.LazyGuard(), utilities.no_init_weights():
        model = construct(family, text_layers, job.shrink, vision_layers)
    block = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype("float32")
    for name, parameter in model.named_parameters():
        values = np.resize(block, parameter.shape)
        is_scale = values.ndim == 1 and name.endswith("weight")
        parameter.get_tensor().set(values + 1 if is_scale else values, paddle.CPUPlace())
    model.eval()
    model.generation_config.use_cache = True
    return model


def inputs_of(family: Family, page: tuple[int, int]) -> dict[str, Tensor]:
    patches = page[0] * page[1]
    ids = paddle.to_tensor([[VISION_START] + [IMAGE] * (patches // 4) + [20] * (PROMPT_TOKENS - 1)])
    return {
        "input_ids": ids,
        "attention_mask": paddle.ones_like(ids),
        "image_grid_thw": paddle.to_tensor([[1, *page]]),
        "pixel_values": paddle.randn([patches, 3, 14, 14] if family == OCR_VL else [patches, 1176]),
    }


def prefill_seconds(model: Layer, family: Family, page: tuple[int, int]) -> np.ndarray:
    """[as run, at the real depth]"""
    blocks = model.visual.vision_model.encoder.layers if family == OCR_VL else model.visual.blocks
    hooks = [add for x in blocks for add in (x.register_forward_pre_hook, x.register_forward_post_hook)]
    hooks += [x.register_forward_pre_hook for x in (model.model.layers[0].input_layernorm, model.model.norm)]
    inputs, marks = inputs_of(family, page), []
    with ExitStack() as stack:
        for add in hooks:
            stack.callback(add(lambda *_: marks.append(time.perf_counter())).remove)
        start = time.perf_counter()
        model.generate(inputs, max_new_tokens=1)
        total = time.perf_counter() - start
    per_layer = np.diff(marks)[::2]
    return np.array([total, total + per_layer @ (np.array([*family.vision_layers, family.text[0]]) - 1)])


def race_prefill(family: Family, job: Job) -> tuple[np.ndarray, np.ndarray]:
    """The unpatched the patched model's best `prefill_seconds`. A page is too slow to serve as a warm-up."""
    model, stock, patched = build(family, job), [], []
    for page in (WARM_UP, *[job.page] * job.rounds):
        stock.append(prefill_seconds(model, family, page))
        pf.patch(model, verbose=False)
        patched.append(prefill_seconds(model, family, page))
        pf.unpatch(model)
    return np.min(stock[1:], axis=0), np.min(patched[1:], axis=0)


def race_decoding(job: Job) -> tuple[float, float]:
    """Seconds per token of `generate`: stock, and patched with bfloat16 weights."""
    layers = OCR_VL.text[0]
    models = {name: build(OCR_VL, job, layers) for name in ("stock", "patched")}
    pf.patch(models["patched"], "bfloat16", verbose=False)
    length = job.page[0] * job.page[1] // 4 + PROMPT_TOKENS
    past = [[paddle.randn([1, length, 2, 128 // job.shrink]) for _ in "kv"] for _ in range(layers)]
    ids = paddle.full([1, length + 1], 20, "int64")
    inputs = {"input_ids": ids, "attention_mask": paddle.ones_like(ids), "past_key_values": past}

    def contender(model: Layer) -> Any:
        model.rope_deltas_var.set(paddle.zeros([1, 1], "int64"))  # what a prefill leaves
        return lambda: model.generate(inputs, max_new_tokens=NEW_TOKENS)

    seconds = interleaved({name: contender(x) for name, x in models.items()}, rounds=job.rounds + 1, rest=0.1)
    return seconds["stock"] / NEW_TOKENS, seconds["patched"] / NEW_TOKENS


def prefill_mib(job: Job, patched: bool) -> float:
    """The peak above the loaded model. It is one layer's, so depth adds only the KV cache."""
    model, inputs = build(OCR_VL, job), inputs_of(OCR_VL, job.page)
    if patched:
        pf.patch(model, verbose=False)
    model.generate(inputs_of(OCR_VL, WARM_UP), max_new_tokens=1)
    return peak_rise_mib(lambda: model.generate(inputs, max_new_tokens=1))


def row(name: str, stock: float, patched: float, unit: str, target: float) -> str:
    ratio = stock / patched
    cells = [name, f"{stock:.4g} {unit}", f"{patched:.4g} {unit}", at_least(ratio, target)]
    return f"| {' | '.join(cells)} |"


def report_page(job: Job) -> None:
    print("Memory", file=sys.stderr)
    stock_mib, patched_mib = (in_new_process(prefill_mib, job, patched) for patched in (False, True))
    rows = [row("PaddleOCR-VL, prefill memory above the weights", stock_mib, patched_mib, "MiB", 8)]
    print("Decoding", file=sys.stderr)
    stock_ms, patched_ms = (1000 * x for x in race_decoding(job))
    rows.append(row("PaddleOCR-VL, a token after a page, bfloat16 weights", stock_ms, patched_ms, "ms", 3))
    for family in (OCR_VL, DOCBEE, DOCBEE2):
        print(f"Prefill of {family.name}", file=sys.stderr)
        kinds = (
            f"{len(family.vision_layers)} + 1 layers",
            f"scaled to {sum(family.vision_layers)} + {family.text[0]} layers",
        )
        for kind, stock, patched in zip(kinds, *race_prefill(family, job), strict=True):
            rows.append(row(f"{family.name}, prefill, {kind}", stock, patched, "s", family.target))

    print(f"\nA page of {job.page[0]} x {job.page[1]} patches.")
    print("Layers are vision + text. Scaled rows multiply each layer's measured time by its real count.\n")
    print("| Case | Unpatched | Patched | Ratio |", "|---" * 4 + "|", *rows, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to prove that it runs")
    parser.add_argument(
        "--rounds", type=int, default=1, choices=range(1, 10), metavar="N", help="runs for each contender"
    )
    options, cores = parser.parse_args(), len(os.sched_getaffinity(0))
    page, shrink, threads = ((24, 24), 8, 1) if options.quick else ((84, 60), 1, cores)
    job = Job(page, shrink, options.rounds, threads)

    widths = "real widths" if shrink == 1 else f"1/{shrink} of the real widths"
    print_machine()
    print(f"{threads} thread(s); {widths}; random weights.")
    report_page(job)


if __name__ == "__main__":
    main()
