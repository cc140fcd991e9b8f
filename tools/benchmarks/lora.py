"""Times a LoRA training step of PaddleFormers' PaddleOCR-VL, unpatched and patched. Needs PaddleFormers.

    python -m tools.benchmarks.lora [--quick]

The model has its real widths, a third of its depth and random weights. Every projection of the tower and the
decoder has an adapter of rank 8. The step is forward and backward on one crop of 576 patches and 75 tokens.
"""

from __future__ import annotations

import argparse
import logging
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.nn import Layer

import paddle_fusion as pf
from paddle_fusion.testing.timing import interleaved
from tools.benchmarks.patched_models import OCR_VL, inputs_of, ocr_vl_config
from tools.benchmarks.tables import at_least, print_machine, print_table

THREADS, TEXT_LAYERS, VISION_LAYERS, ANSWER_TOKENS = 2, 6, 9, 75
ADAPTED = [".*_proj", ".*fc[12]"]
WEIGHT_DTYPES = {"`patch(model)`": None, '`patch(model, "float32")`': "float32"}


def adapted_model(shrink: int) -> Layer:
    # The model's module imports Triton, for a kernel that it uses only on a GPU.
    absent = SimpleNamespace(apply_rotary_pos_emb_vision=SimpleNamespace(is_available=lambda *_: False))
    sys.modules.setdefault("paddleformers.triton_kernels", absent)  # type: ignore[arg-type]
    package = "paddleformers.transformers.paddleocr_vl"
    peft, settings = import_module("paddleformers.peft"), ocr_vl_config(shrink, TEXT_LAYERS, VISION_LAYERS)
    config = import_module(f"{package}.configuration").PaddleOCRVLConfig(**settings)
    for part in (config, config.vision_config):
        part.fuse_rms_norm, part._attn_implementation = False, "eager"  # the fused ones have no CPU kernel
    model = import_module(f"{package}.modeling").PaddleOCRVLForConditionalGeneration(config)
    model = peft.LoRAModel(model, peft.LoRAConfig(target_modules=ADAPTED, r=8))
    model.mark_only_lora_as_trainable()
    model.train()
    return model


def step_of(model: Layer, page: tuple[int, int]) -> Callable[[], None]:
    inputs = inputs_of(OCR_VL, page)
    ids = paddle.concat([inputs["input_ids"], paddle.full([1, ANSWER_TOKENS], 20, "int64")], axis=1)
    inputs |= {"input_ids": ids, "attention_mask": paddle.ones_like(ids)}

    def step() -> None:
        logits = model(**inputs, return_dict=True).logits
        paddle.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]).backward()
        model.clear_gradients()

    return step


def product_flops(model: Layer, step: Callable[[], None], patches: int) -> float:
    """Of the frozen linears, forward and to their inputs, and of the tower's attention."""
    flops = 0.0

    def count(layer: Layer, inputs: Any) -> None:
        nonlocal flops
        rows = int(inputs[0].size) // inputs[0].shape[-1]
        flops += 2 * rows * math.prod(layer.weight.shape) * (1 + (not inputs[0].stop_gradient))

    with ExitStack() as hooks:
        for layer in model.sublayers():
            if isinstance(layer, paddle.nn.Linear) or type(layer).__name__ == "LMHead":
                hooks.callback(layer.register_forward_pre_hook(count).remove)
        step()
    return flops + VISION_LAYERS * 14 * patches**2 * model.model.config.vision_config.hidden_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to prove that it runs")
    shrink, page, rounds = (8, (4, 4), 1) if parser.parse_args().quick else (1, (12, 48), 3)
    logging.disable(logging.WARNING)
    pf.set_num_threads(THREADS)
    stock, patched = adapted_model(shrink), {name: adapted_model(shrink) for name in WEIGHT_DTYPES}
    for name, model in patched.items():
        pf.patch(model, WEIGHT_DTYPES[name], verbose=False)
    flops = product_flops(stock, step_of(stock, page), page[0] * page[1])
    square = paddle.randn([1024, 1024])
    product = pf.nn.FusedLinear(square)
    contenders = {name: step_of(model, page) for name, model in ({"Unpatched": stock} | patched).items()}
    seconds = interleaved(contenders | {"product": lambda: product(square)}, rounds)
    at_full_rate = flops / (2 * 1024**3) * seconds["product"]

    print_machine()
    rows = [["Unpatched", f"{seconds['Unpatched']:.2f}", "", ""]]
    for name in patched:
        speed, share = seconds["Unpatched"] / seconds[name], at_full_rate / seconds[name]
        rows.append([name, f"{seconds[name]:.2f}", at_least(speed, 1.5), f"{share:.0%}"])
    print_table(["Two threads", "A step, s", "Speed-up", "Products at our full rate ÷ the step"], rows)


if __name__ == "__main__":
    main()
