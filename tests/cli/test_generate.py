"""`paddle-fusion generate`."""

import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, decoders, models

from paddle_fusion.cli import main
from paddle_fusion.cli.console import Console
from paddle_fusion.cli.generate import SAMPLE_IMAGE
from paddle_fusion.cli.generate.answers import Answers, Place
from paddle_fusion.engine import Engine, Generation, Request
from paddle_fusion.models import load
from tests.documents.samples import reciting, text_pdf
from tests.examples.conftest import reference, tiny_folder  # noqa: F401

# ruff: noqa: F811

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's processes and terminals")


@pytest.fixture
def generate(tiny_folder, capsys, set_threads, monkeypatch):
    """Returns the exit status, stdout (as records with --json) and stderr."""
    monkeypatch.setenv("PADDLE_FUSION_NUM_THREADS", "1")  # the command then leaves the count alone

    def run(*arguments):
        try:
            status = main(["generate", "--model", str(tiny_folder), *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()] if "--json" in arguments else out, err

    return run


def noise(seed, size=(40, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), "uint8"))


def document(path, format, count, size=(40, 30)):
    rest = [noise(seed, size) for seed in range(1, count)]
    noise(0, size).save(path, format, save_all=True, append_images=rest)
    return path


def model_stopping_at(tiny_folder, tmp_path, tokens):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens}))
    return folder


def test_with_no_file_it_asks_about_the_cat_unsplit(generate, tiny_folder, reference):
    tokens = reference["tiny"]["tokens"]
    status, out, err = generate("--max-new-tokens", len(tokens))
    assert (status, out) == (0, load(tiny_folder).decode(tokens) + "\n")
    assert "<global-img>" in out
    assert re.search(r"is ready after [\d.]+ s, with unrounded weights", err)
    assert "1/1 pages, 1/1 tiles" in err and "\r" not in err
    assert "the answer was cut at 24 token(s), the limit of --max-new-tokens" in err


def test_a_pdfs_text_layer_is_the_draft(generate, tiny_folder, tmp_path, monkeypatch):
    path = text_pdf(tmp_path / "text.pdf", ["A small exam-\nple of\ntext"])
    drafts, stream = [], Engine.stream
    monkeypatch.setattr(
        Engine, "stream", lambda self, x: stream(self, (drafts.append(y.draft) or y for y in x))
    )
    assert generate(path, "--no-split-image", "--max-new-tokens", 2)[0] == 0
    assert [load(tiny_folder).decode(x) for x in drafts] == ["A small example of text"]


def test_a_file_is_split_as_the_checkpoint_says(generate, reference):
    case = reference["tiny_split_penalised"]
    options = ("--prompt", case["question"], "--repetition-penalty", 1.5, "--max-new-tokens", 24, "--json")
    _, (record,), _ = generate("--weights", "Float32", SAMPLE_IMAGE, *options)
    assert 0 < record.pop("first_token_s") < record.pop("total_s")
    assert record.pop("prompt_tokens") > 5 * 4
    text = case["text"]
    assert record == {
        "input": str(SAMPLE_IMAGE),
        "page": None,
        "text": text,
        "tokens": 24,
        "finish": "length",
        "tiles": 5,
    }
    assert generate(SAMPLE_IMAGE, "--no-split-image", *options)[1][0]["tiles"] == 1


def test_an_answer_runs_to_its_stop_token_or_the_end_of_the_context(
    generate, tiny_folder, tmp_path, reference
):
    tokens = reference["tiny"]["tokens"]
    _, (record,), err = generate("--model", model_stopping_at(tiny_folder, tmp_path, tokens[7]), "--json")
    assert (record["tokens"], record["finish"], record["text"].rstrip("\ufffd")[-1]) == (8, "stop", "n")
    assert "warning" not in err
    status, (record,), err = generate("--prompt", "a" * 480, "--json")
    assert status == 1 and record["prompt_tokens"] + record["tokens"] == 512 and "the model's context" in err


@pytest.mark.parametrize("sampling", [(), ("--temperature", 1.5, "--top-p", 0.9, "--seed", 3)])
def test_answers_come_in_input_order_whatever_the_batch(generate, tiny_folder, tmp_path, sampling):
    inputs = [document(tmp_path / "a.png", "TIFF", 4), SAMPLE_IMAGE, document(tmp_path / "b", "PDF", 2)]
    model = model_stopping_at(tiny_folder, tmp_path, list(range(0, 256, 9)))
    options = ("--model", model, "--max-new-tokens", 30, *sampling)
    status, records, _ = generate(inputs[0], *options, *inputs[1:], "--json")
    assert status == 0 and [record["page"] for record in records] == [1, 2, 3, 4, None, 1, 2]
    lengths = [record["tokens"] for record in records]
    assert lengths != sorted(lengths)  # so some finished out of turn
    for batch_size in (1, 3):
        out = generate(*inputs, *options, "--batch-size", batch_size)[1]
        assert out == "".join(record["text"] + "\n" for record in records)


def test_a_loop_is_stopped(generate, tmp_path):
    status, (record,), err = generate("--model", reciting(tmp_path, list("abc"), then=0), "--json")
    assert (status, record["finish"]) == (1, "loop") and 100 < record["tokens"] < 200
    assert record["text"] == ("abc" * 99)[: record["tokens"]] and "stopped in a loop" in err


def test_field_123_the_first_page_is_printed_before_the_others_are_encoded(generate, tmp_path, monkeypatch):
    tiles, write = [], Console.write
    monkeypatch.setattr(Console, "write", lambda self, text: tiles.append(self.tiles) or write(self, text))
    generate(document(tmp_path / "a.tif", "TIFF", 10), "--no-split-image", "--max-new-tokens", 30, "--json")
    assert (tiles[0], tiles[-1]) == (1, 10)


def test_field_115_a_long_page_is_noticed(generate, tmp_path):
    path = text_pdf(tmp_path / "receipt.pdf", ["Bread 2.50"], size=(226, 6000))
    assert "its print may be too small" in generate(path, "--max-new-tokens", 1)[2]


def test_the_seed_decides_a_sampled_answer(generate):
    texts = [generate("--temperature", 1, "--seed", seed, "--max-new-tokens", 20)[1] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_what_cannot_be_read_is_named_and_the_rest_answered(generate, tmp_path):
    (tmp_path / "cut.png").write_bytes(SAMPLE_IMAGE.read_bytes()[:5000])
    (tmp_path / "cut.pdf").write_bytes(b"%PDF-1.4\n1 0 obj")
    (tmp_path / "empty").touch()
    rest = [Image.new("F", (4, 4)), noise(1)]
    noise(0).save(tmp_path / "mixed.tif", save_all=True, append_images=rest)
    bad = [tmp_path / name for name in ("absent", "cut.png", "cut.pdf", "empty", "")]
    status, records, err = generate(
        *bad[:2], tmp_path / "mixed.tif", *bad[2:], "--max-new-tokens", 1, "--json"
    )
    assert status == 1 and [record["page"] for record in records] == [1, 3]
    named = re.findall(r"^error: cannot read (.*?): ", err, re.MULTILINE)
    assert named == [*map(str, bad[:2]), f"{tmp_path}/mixed.tif, page 2", *map(str, bad[2:])]
    assert "8/8 pages" in err


@pytest.mark.parametrize(("damage", "answered"), [("directory", [1, 3]), ("tail", [1, 2])])
def test_a_damaged_page_of_a_tiff_fails_alone(generate, tmp_path, damage, answered):
    path = document(tmp_path / "scan.tif", "TIFF", 3)
    content, rgb = path.read_bytes(), struct.pack("<HHIH", 262, 3, 1, 2)
    _, second, third = (found.start() for found in re.finditer(re.escape(rgb), content))
    unknown = content[: second + 8] + b"\x63" + content[second + 9 :]
    path.write_bytes(unknown if damage == "directory" else content[: third - 40])
    status, records, err = generate(path, "--max-new-tokens", 1, "--json")
    assert status == 1 and [record["page"] for record in records] == answered
    assert err.count("error: ") == 1


def test_with_nothing_to_read_the_model_is_not_loaded(generate):
    status, out, err = generate("absent.png", "--model", "./absent/model/folder")
    assert (status, out, err) == (1, "", "error: cannot read absent.png: No such file or directory\n")


def test_a_blank_image_is_noticed(generate, tmp_path):
    Image.new("RGBA", (9, 9)).save(tmp_path / "clear.png")
    status, records, err = generate(tmp_path / "clear.png", SAMPLE_IMAGE, "--max-new-tokens", 1, "--json")
    assert (status, len(records), err.count("is blank")) == (0, 2, 1)
    assert "clear.png: the image is blank" in err


def test_a_page_whose_tiles_do_not_fit_the_context_fails_alone(generate, tmp_path):
    noise(0, (90, 9)).save(tmp_path / "strip.png")
    options = ("--prompt", "a" * 420, "--max-new-tokens", 1, "--json")
    status, records, err = generate(SAMPLE_IMAGE, tmp_path / "strip.png", *options)
    assert status == 1 and [record["tiles"] for record in records] == [3]
    assert f"cannot answer {SAMPLE_IMAGE}: the prompt has" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch-size", 0], "--batch-size is 0"),
        (["--max-new-tokens", -1], "--max-new-tokens is -1"),
        (["--temperature", "nan"], "--temperature is nan"),
        (["--top-k", -1], "--top-k is -1"),
        (["--top-p", 1.5], "--top-p is 1.5"),
        (["--seed", 2**64], "--seed is"),
        (["--repetition-penalty", 0], "--repetition-penalty is 0"),
        (["--weights", "int4"], "invalid choice: 'int4'"),
        (["--compute", "INT8", "--weights", "float32"], "--compute is int8 and --weights is float32"),
        (["--prompt", os.fsdecode(b"caf\xe9")], "not valid UTF-8, at character 4"),
        (["--prompt", "a" * 100_001], "expected at most 100,000"),
        (["--prompt", "a" * 600, SAMPLE_IMAGE, SAMPLE_IMAGE], "expected fewer than 512"),
        (["--model", "./absent/model/folder"], "./absent/model/folder is no folder"),
    ],
)
def test_bad_arguments_get_one_line(generate, arguments, message):
    status, out, err = generate(*arguments)
    (line,) = (line for line in err.splitlines() if " is ready after " not in line)
    assert status and not out and line.startswith("error: ") and message in line


def test_it_says_what_to_install(generate, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "paddle_fusion.documents.pdf", raising=False)
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    status, _, err = generate(document(tmp_path / "a.pdf", "PDF", 1))
    assert status == 1 and err.count("\n") == 1 and err.endswith("pip install pypdfium2\n")


@linux_only
def test_it_uses_the_threads_of_the_kernels(generate, set_threads):
    set_threads(5)
    assert "on 5 thread(s)" in generate("--max-new-tokens", 1)[2]


def streamed(tokenizer, tokens):
    """The pieces that are printed as the tokens come."""
    pieces = []
    console = SimpleNamespace(
        write=pieces.append, pages_done=0, refresh=lambda: None, error=lambda text: None
    )
    model = SimpleNamespace(chat=SimpleNamespace(tokenizer=tokenizer), strips_answers=True)
    answers = Answers(model, "", console, as_json=False)
    answers.expect(Place("a", None), Request([1]), 1)
    for end in range(1, len(tokens) + 1):
        answers.add(0, Generation(tokens[:end], "length" if end == len(tokens) else None))
    return [piece for piece in pieces[:-1] if piece]


@pytest.fixture
def tokenizer(tiny_folder):
    return Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))


def test_streamed_text_never_breaks_a_character(tokenizer):
    tokens = tokenizer.encode(" \né 🐈<global-img>€").ids[:-1]
    assert streamed(tokenizer, tokens) == ["é", " ", "🐈", "<global-img>", "\ufffd"]


def test_streamed_text_is_the_decoded_text(tokenizer):
    random = np.random.default_rng(0)
    parts = [tokenizer.encode(text).ids for text in ("a", " ", "\ufffd" * 9, "🐈", "<image>")]
    for _ in range(200):
        tokens = [x for i in random.integers(0, 5, 12) for x in parts[i][: random.choice([2, 99, 99])]]
        assert "".join(streamed(tokenizer, tokens)) == tokenizer.decode(tokens, False).lstrip()


@pytest.mark.parametrize("tail", ["", " and more"])
def test_a_long_run_of_replacement_characters_is_kept_in_linear_time(tokenizer, monkeypatch, tail):
    steps = []

    class Counting:
        def __init__(self):
            self.stream = decoders.DecodeStream()

        def step(self, *arguments):
            steps.append(arguments)
            return self.stream.step(*arguments)

    text = "a" + "\ufffd" * 1000 + tail
    monkeypatch.setattr("paddle_fusion.models.text_stream.DecodeStream", Counting)
    monkeypatch.setattr("paddle_fusion.documents.loops.LoopDetector.add", lambda self, token: None)
    assert "".join(streamed(tokenizer, tokenizer.encode(text).ids)) == text
    assert 0 < len(steps) < 100  # each decodes all that is held back


def test_an_invalid_byte_after_a_character_of_byte_fallback():
    names = ["▁a", "<0xC3>", "<0xA9>", "<0xE2>"]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    assert "".join(streamed(tokenizer, [0, 1, 2, 3, 0, 0, 1, 2, 3])) == "aé\ufffd a aé\ufffd"


def test_an_option_wins_over_the_folders_setting(generate, tiny_folder, tmp_path):
    folder = model_stopping_at(tiny_folder, tmp_path, 257)
    settings = {"do_sample": True, "temperature": 3.0, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(
        json.dumps(settings | {"eos_token_id": 257, "max_new_tokens": 12})
    )
    flags = ("--temperature", 3, "--top-k", 9, "--top-p", 0.8, "--repetition-penalty", 1.5)
    sampled = generate("--model", folder, "--seed", 1)[1]
    assert sampled == generate(*flags, "--max-new-tokens", 12, "--seed", 1)[1]
    greedy = generate(
        "--model", folder, "--temperature", 0, "--repetition-penalty", 1, "--max-new-tokens", 24
    )
    assert sampled != greedy[1] == generate("--max-new-tokens", 24)[1]


@linux_only
def test_the_bar_keeps_out_of_the_answers_on_a_terminal(monkeypatch):
    import fcntl
    import termios

    reader, writer = os.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        patch.setattr(sys, "stderr", terminal)
        console = Console(2)
        console.start()
        console.write("A cat")
        console.on_tile(0, 3)
        console.note("a note")
        console.write(" is here.\n")
        console.close()
        terminal.write("END\n")
        terminal.flush()
        shown = b""
        while b"END\r\n" not in shown:  # a terminal may deliver the line end on its own
            shown += os.read(reader, 65536)
    os.close(reader)
    assert b"0/2 pages, 0/3 tiles" in shown
    # What stays on a line is what follows its last carriage return.
    lines = [line.rpartition("\r")[2] for line in shown.decode().split("\r\n")]
    assert lines == ["A cat is here.", "a note", "END", ""]


def test_ctrl_c_ends_it_quietly(generate, monkeypatch):
    monkeypatch.setattr(Answers, "add", lambda *_: signal.raise_signal(signal.SIGINT))
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    status, out, err = generate()
    signal.signal(signal.SIGINT, inherited)
    assert (status, out) == (130, "") and "error" not in err


def test_a_closed_pipe_ends_it_quietly_and_it_imports_no_framework_but_paddle(tiny_folder):
    script = "import sys; sys.modules.update(torch=None, transformers=None); import paddle_fusion.__main__"
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", script, "generate", "--model", tiny_folder]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, timeout=300)
    os.close(writer)
    assert done.returncode == 141 and not re.search("Traceback|Exception|error", done.stderr), done.stderr


def test_the_other_commands_need_none_of_its_packages(run_python):
    hidden = ["huggingface_hub", "jinja2", "pypdfium2", "tokenizers"]
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import paddle_fusion.__main__"
    assert "versions" in json.loads(run_python("-c", script, "info", "--json").stdout)


@linux_only
def test_memory_does_not_grow_with_the_pages_of_a_pdf(generate, tmp_path, monkeypatch):
    """Each page holds an image of its own, 0.25 MB in the file and 0.5 MB decoded."""
    monkeypatch.setattr("paddle_fusion.documents.pdf.EDGE", 128)
    path, resident, write = tmp_path / "long.pdf", [], Console.write
    noise(0, (400, 400)).save(path, save_all=True, append_images=[noise(1, (400, 400))] * 199, quality=100)

    def measuring(console, text):
        with open("/proc/self/statm") as file:
            resident.append(int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
        write(console, text)

    monkeypatch.setattr(Console, "write", measuring)
    status, records, _ = generate(path, "--no-split-image", "--max-new-tokens", 2, "--json")
    assert (status, len(records)) == (0, 200) and path.stat().st_size > 40 * 2**20
    assert max(resident) - max(resident[:20]) < 8 * 2**20


@pytest.mark.model
def test_granite_docling_reads_a_page_with_its_markup(native, generate, set_threads):
    set_threads(2)
    options = ("--model", "ibm-granite/granite-docling-258M", "--compute", "int8")
    _, (record,), _ = generate(
        files("skimage") / "data/page.png", *options, "--max-new-tokens", 300, "--json"
    )
    assert record["finish"] == "stop"
    assert re.fullmatch(
        r"<doctag>.*<loc_\d+>Region-based segmentation<.*</doctag>", record["text"], re.DOTALL
    )


@pytest.mark.model
def test_smolvlm_500m_sees_the_cat(native, generate, set_threads):
    set_threads(2)
    status, out, _ = generate("--model", "HuggingFaceTB/SmolVLM-500M-Instruct", "--max-new-tokens", 16)
    assert status == 0 and re.search(r"\bcat\b", out, re.IGNORECASE)
