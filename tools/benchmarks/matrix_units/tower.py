"""Benchmarks granite-docling's vision tower on one tile of a page, from pixels to token embeddings."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial

import numpy as np

import paddle_fusion as pf
from paddle_fusion.models.checkpoint import Checkpoint
from paddle_fusion.models.folder import model_folder
from paddle_fusion.models.smolvlm.config import read_config
from paddle_fusion.models.smolvlm.tiles import Tiler
from paddle_fusion.models.smolvlm.vision import VisionTower
from tools.accuracy import models
from tools.benchmarks.matrix_units import peers
from tools.benchmarks.matrix_units.comparison import COMPUTE_DTYPES
from tools.benchmarks.matrix_units.race import Contender, Local, Settings, race
from tools.benchmarks.matrix_units.strip import printed_strip
from tools.benchmarks.matrix_units.tower_weights import Tower
from tools.benchmarks.tables import at_least, milliseconds, print_table

REST = 0.25  # seconds for the last library's threads to stop spinning


def relative_errors(contenders: dict[str, Contender]) -> dict[str, float]:
    results = {name: np.array(contender.result()) for name, contender in contenders.items()}
    exact = results["float32"]
    return {name: float(np.linalg.norm(y - exact) / np.linalg.norm(exact)) for name, y in results.items()}


def target_rows(times: dict[int, dict[str, float]]) -> Iterator[list[str]]:
    for threads, seconds in times.items():
        row = [str(threads), at_least(seconds["float32"] / seconds["int8"], 2)]
        others = [(value, name) for name, value in seconds.items() if name not in COMPUTE_DTYPES]
        if others:
            quickest, name = min(others)
            yield [*row, name, at_least(quickest / seconds["int8"], 1.2)]
        else:
            yield [*row, "", ""]


def report(settings: Settings) -> None:
    folder = model_folder(models.READER)
    config = read_config(folder)
    vision, merge = config["vision_config"], config["scale_factor"]
    vision["num_hidden_layers"] = settings.size(vision["num_hidden_layers"])
    page, tiler = printed_strip(), Tiler(folder, vision["image_size"])
    tile = tiler.pixels(tiler.tiles(page, tiler.grid(page.size, split=True))[0])
    ours = {
        mode: Local(partial(VisionTower(Checkpoint(folder, mode, dtype), config), tile))
        for mode, dtype in COMPUTE_DTYPES.items()
    }

    print(f"\ngranite-docling's vision tower, {vision['num_hidden_layers']} layer(s), on one tile.")
    print("The error is the norm of the difference from our float32's output, over that output's.")
    is_capped = "ONEDNN_MAX_CPU_ISA" in os.environ  # which ONNX Runtime does not obey
    libraries = peers.available(settings, *(x for x in peers.PEERS if x != "ONNX Runtime" or not is_capped))
    times: dict[int, dict[str, float]] = {}
    errors: dict[str, float] = {}
    for threads in settings.threads:
        pf.set_num_threads(threads)
        with peers.started(libraries, threads) as others:
            contenders: dict[str, Contender] = dict(ours)
            for peer in others:
                contenders.update(peer.build("tower", Tower(folder, vision, merge), tile))
            errors = errors or relative_errors(contenders)
            times[threads] = race(contenders, settings.rounds(3), rest=REST)

    rows = [
        [name, *(milliseconds(seconds[name]) for seconds in times.values()), f"{error:.2%}"]
        for name, error in errors.items()
    ]
    print_table(["Contender", *(f"{threads} thread(s), ms" for threads in times), "Error"], rows)
    print_table(["Threads", "float32 / int8", "Quickest peer", "Its time / our int8's"], target_rows(times))
