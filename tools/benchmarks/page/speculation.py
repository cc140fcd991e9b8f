"""Times one request with and without speculative decoding, alternating engines every few tokens."""

from __future__ import annotations

import argparse
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from paddle_fusion.engine import Engine, Request
from paddle_fusion.models import VLM, load
from tools.benchmarks.page import MODEL, PROMPT, document
from tools.benchmarks.tables import at_least, print_table

TURN = 50  # tokens
COLUMNS = {"Tokens a step": 3, "Speed-up": 1.8, "With no text layer": 1.15, "When guesses fail": 0.97}


def race(model: VLM, requests: list[Request]) -> tuple[list[float], list[float]]:
    """The first request is decoded without guesses. -> the others' tokens a step, and their speed-ups"""
    engines = [Engine(model.spec, model.weights, speculate=index > 0) for index in range(len(requests))]
    answers = [engine.submit(request) for engine, request in zip(engines, requests, strict=True)]
    for engine, answer in zip(engines, answers, strict=True):
        while not (answer.tokens or answer.finish):
            engine.step()
    seconds, goal = np.zeros(len(requests)), 0
    while not all(answer.finish for answer in answers):
        goal += TURN
        for index, (engine, answer) in enumerate(zip(engines, answers, strict=True)):
            start = time.perf_counter()
            while len(answer.tokens) < goal and not answer.finish:
                engine.step()
            seconds[index] += time.perf_counter() - start
    if any(answer.tokens != answers[0].tokens for answer in answers):
        raise SystemExit("speculation changed an answer")
    return [len(x.tokens) / x.steps for x in answers[1:]], list(seconds[0] / seconds[1:])


def figures(model: VLM, pdf: Path, quick: bool) -> list[float]:
    image, text = document.first_page(pdf)
    request = model.request(image, PROMPT, split=not quick, max_new_tokens=4 if quick else 2000)
    drafted = replace(request, draft=model.draft(text))
    (tokens_a_step, _), speed_ups = race(model, [request, drafted, request])
    # So hot an answer is random tokens.
    astray = replace(drafted, temperature=50.0, seed=0, stop_tokens=(), max_new_tokens=4 if quick else 200)
    return [tokens_a_step, *speed_ups, *race(model, [astray, astray])[1]]


def report(options: argparse.Namespace) -> None:
    model = load(MODEL, compute_dtype="int8")
    with document.pdfs(options) as pdfs:
        found = {pdf.stem: figures(model, pdf, options.quick) for pdf in pdfs}
    rows = [[name, *(f"{x:.2f}" for x in values)] for name, values in found.items()]
    medians = map(median, zip(*found.values(), strict=True))
    print_table(["Page", *COLUMNS], [*rows, ["Median", *map(at_least, medians, COLUMNS.values())]])
