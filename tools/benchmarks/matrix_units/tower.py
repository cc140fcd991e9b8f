"""granite-docling's vision tower on one tile of a page, from its pixels to the decoder's tokens."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
from transformers import AutoConfig, AutoProcessor

import paddle_fusion as pf
from examples.smolvlm import prompt
from examples.smolvlm.checkpoint import Checkpoint
from examples.smolvlm.model import Encoder
from tools.accuracy import models, pages
from tools.benchmarks.matrix_units import peers
from tools.benchmarks.matrix_units.comparison import COMPUTE_DTYPES
from tools.benchmarks.matrix_units.race import Contender, Local, Settings, race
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
            yield [*row, name, at_least(quickest / seconds["int8"], 1.15)]
        else:
            yield [*row, "", ""]


def report(settings: Settings) -> None:
    folder = prompt.model_folder(models.READER)
    config = AutoConfig.from_pretrained(folder).to_dict()
    vision, merge = config["vision_config"], config["scale_factor"]
    vision["num_hidden_layers"] = settings.size(vision["num_hidden_layers"])
    page = pages.render("two columns").image
    tile = prompt.encode(AutoProcessor.from_pretrained(folder), page, models.QUESTION, split=True)[1][0]
    ours = {}
    for mode, dtype in COMPUTE_DTYPES.items():
        ours[mode] = Local(
            partial(Encoder(Checkpoint(folder, mode, compute_dtype=dtype), vision, merge), tile)
        )

    print(f"\ngranite-docling's vision tower, {vision['num_hidden_layers']} layer(s), on one tile.")
    print("The error is the norm of the difference from our float32's output, over that output's.")
    libraries = peers.available(settings, *peers.PEERS)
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
