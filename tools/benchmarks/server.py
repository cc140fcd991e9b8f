"""Benchmarks `paddle-fusion serve` on a page's 20 crops, against in-process use and llama.cpp's server.

    python -m tools.benchmarks.server [--model FOLDER] [--llama 'llama-server -m ... --mmproj ...'] [--quick]

The model is PaddleOCR-VL at full size with random weights. If FOLDER is new, the model is written there for
llama.cpp's converter. The crops, of 144 to 300 image tokens, are sent at once by the `openai` package, as
PaddleOCR sends them. Each gets 75 sampled tokens, because greedy output from random weights loops, which
would favour speculative decoding. The variants run in alternation, each in a new process after one warm-up
request.
"""

from __future__ import annotations

import argparse
import base64
import io
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import openai
from PIL import Image

import paddle_fusion as pf
from paddle_fusion.engine import Engine
from paddle_fusion.native import loader
from tools.benchmarks.ocr_page.folder import write_model
from tools.benchmarks.ocr_page.reader import CROPS, NEW_TOKENS, Layout
from tools.benchmarks.processes import in_new_process
from tools.benchmarks.tables import at_least, print_machine, print_table, print_units

THREADS, PROMPT = 2, "OCR:"
SERVER, LIBRARY, LLAMA = "`serve --compute int8`", "The library alone", "llama-server, Q8_0"
SAMPLING = {"temperature": 1.0, "top_k": 40, "seed": 1}
WARM_UP = Image.new("RGB", (400, 400), "grey")


def crops() -> list[Image.Image]:
    layout = Layout(CROPS)
    return [Image.fromarray(layout.page).crop(box["coordinate"]) for box in layout.boxes]


def through_the_library(folder: Path) -> tuple[float, int]:
    """Seconds, and the tokens of the prompts and the answers."""
    pf.set_num_threads(THREADS)
    model, images = pf.models.load(folder, compute_dtype="int8"), crops()
    engine = Engine(model.spec, model.weights)
    engine.generate([model.request(WARM_UP, PROMPT, max_new_tokens=2)])
    start = time.perf_counter()
    requests = [model.request(x, PROMPT, max_new_tokens=NEW_TOKENS, **SAMPLING) for x in images]  # type: ignore[arg-type]
    tokens = sum(len(x.tokens) for x in engine.generate(requests))
    return time.perf_counter() - start, tokens + sum(len(x.ids) for x in requests)


def data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(client: openai.OpenAI, url: str, new_tokens: int = NEW_TOKENS) -> int:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
    usage = client.chat.completions.create(
        model="PaddleOCR-VL",
        messages=[{"role": "user", "content": content}],
        max_tokens=new_tokens,
        extra_body=SAMPLING,
    ).usage
    if usage is None or usage.completion_tokens != new_tokens:
        raise RuntimeError(f"the usage is {usage}; expected {new_tokens} new tokens")
    return usage.total_tokens


def through_a_server(command: Sequence[str]) -> tuple[float, int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key="none", timeout=3600, max_retries=9
    )
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=sys.stderr) as server, ThreadPoolExecutor(CROPS) as pool:
        try:
            urls = list(map(data_url, crops()))
            ask(client, data_url(WARM_UP), 2)  # which is tried again until the server is up
            start = time.perf_counter()
            tokens = sum(pool.map(partial(ask, client.with_options(max_retries=0)), urls))
            return time.perf_counter() - start, tokens
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, metavar="FOLDER")
    parser.add_argument("--llama", type=shlex.split, metavar="COMMAND", help="with its files and its mode")
    parser.add_argument("--rounds", type=int, default=1, metavar="N")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to prove that it runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder := options.model or Path(scratch, "model")).exists():
            write_model(folder, options.quick)
        serve = [
            "env",
            f"PADDLE_FUSION_NUM_THREADS={THREADS}",
            sys.executable,
            "-m",
            "paddle_fusion",
            "serve",
        ]
        contenders = {
            SERVER: partial(through_a_server, [*serve, "--model", str(folder), "--compute", "int8"]),
            LIBRARY: partial(in_new_process, through_the_library, folder),
        }
        if options.llama:
            threads = ["--threads", str(THREADS), "--threads-batch", str(THREADS), "--ignore-eos"]
            contenders[LLAMA] = partial(through_a_server, [*options.llama, *threads])
        runs = [{name: run() for name, run in contenders.items()} for _ in range(options.rounds)]
    seconds = {name: median(run[name][0] for run in runs) for name in contenders}
    targets = {LIBRARY: 0.95, LLAMA: 1.8 if loader.matrix_units()["int8"] in (None, "avx2") else 3}
    leads = {name: at_least(seconds[name] / seconds[SERVER], targets[name]) for name in list(seconds)[1:]}
    print_machine()
    print_units()
    rows = [[name, str(runs[0][name][1]), f"{seconds[name]:.1f}", leads.get(name, "")] for name in seconds]
    print_table([f"{CROPS} crops", "Tokens", "Seconds", "Its time ÷ the server's"], rows)


if __name__ == "__main__":
    main()
