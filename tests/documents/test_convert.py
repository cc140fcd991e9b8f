"""`paddle-fusion convert` and `documents.convert`, on tiny models."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from paddle_fusion import documents
from paddle_fusion.documents.local import LocalReaders
from tests.documents.samples import LINE, faded_scan, reciting, text_pdf

pytest.importorskip("docling_core", reason="needs the extra `documents`")

SAYS_THE_LINE = ["<doctag><text><loc_1><loc_1><loc_99><loc_9>", LINE, "</text></doctag>"]
SHORT = ("--max-new-tokens", 12)


@pytest.fixture
def model(tmp_path):
    return reciting(tmp_path, SAYS_THE_LINE)


@pytest.fixture
def submitted(monkeypatch):
    """The numbers of the pages that go to the model."""
    numbers, submit = [], LocalReaders.submit
    monkeypatch.setattr(
        LocalReaders,
        "submit",
        lambda self, page, done: numbers.append(page.number) or submit(self, page, done),
    )
    return numbers


def scans(path, count, seed=0):
    """The tiny model's answer differs from page to page."""
    pixels = np.random.default_rng(seed).integers(0, 256, (count, 4, 3, 3), "uint8")
    first, *rest = (Image.fromarray(x).resize((30, 40)) for x in pixels)
    first.save(path, "TIFF", save_all=True, append_images=rest)
    return path


def files_in(folder):
    return {x.relative_to(folder).as_posix(): x.read_text("utf-8") for x in folder.rglob("*") if x.is_file()}


def test_markdown_goes_to_stdout_and_a_blank_page_gives_nothing(convert, model, tmp_path, cache):
    status, out, err = convert(text_pdf(tmp_path / "a.pdf", [LINE, "", LINE]), "--model", model)
    assert (status, out) == (0, f"{LINE}\n\n{LINE}\n")
    assert "a.pdf, page 2: it is blank" in err and "3/3 pages" in err and files_in(cache) == {}


def test_a_faded_scan_fails_and_says_what_to_do(convert, model, tmp_path):
    faded_scan(f"{LINE}\n" * 40, 20, 3).save(tmp_path / "faded.png")
    status, out, err = convert(tmp_path / "faded.png", "--model", model)
    assert (status, out.strip()) == (1, "") and err.count("raise the contrast") == 1


def test_stdin_pages_and_a_password(convert, model, tmp_path, monkeypatch):
    content = text_pdf(tmp_path / "a.pdf", [LINE] * 4, encrypt="sesame").read_bytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    status, out, _ = convert("--pages", "2,4", "-", "--password", "sesame", "--to", "JSON", "--model", model)
    assert status == 0 and [x["prov"][0]["page_no"] for x in json.loads(out)["texts"]] == [2, 4]


def test_each_document_has_an_output_of_its_own(convert, model, tmp_path):
    names = [
        "in/a/b.pdf",
        "in/c.pdf",
        "in/c.png",
        "in/c.pdf.pdf",
        "in/D.pdf",
        "d.pdf",
        "x/d.pdf",
        "in/no suffix",
    ]
    for name in (*names, "in/.hidden.pdf"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        text_pdf(tmp_path / name)
    (tmp_path / "in/notes.txt").write_text("no document")
    paths = [tmp_path / x for x in ("in", "d.pdf", "x/d.pdf", "d.pdf")]
    outputs = ["a/b", "c.pdf-2", "c.png", "c.pdf", "D.pdf", "d.pdf-2", "d.pdf-3", "no suffix"]
    for _ in range(2):  # the second run finds the first's outputs among its inputs
        assert convert(*paths, "--output", tmp_path / "in/out", "--model", model)[:2] == (0, "")
        assert files_in(tmp_path / "in/out") == {f"{name}.md": f"{LINE}\n" for name in outputs}


def test_what_cannot_be_read_or_written_is_named_and_the_rest_converted(convert, model, tmp_path):
    for folder in ("in", "empty", "out/taken.md"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "in/cut.pdf").write_bytes(b"%PDF-1.4\n1 0 obj")
    for name, options in (("good", {}), ("locked", {"encrypt": "x"}), ("taken", {})):
        text_pdf(tmp_path / f"in/{name}.pdf", **options)
    paths = [tmp_path / x for x in ("absent", "in", "empty")]
    status, _, err = convert(*paths, "--output", tmp_path / "out", "--model", model)
    errors = [line for line in err.splitlines() if line.startswith("error: ")]
    causes = ["No such file", "cut.pdf", "needs a password", "taken.md cannot be written", "holds no PDF"]
    assert all(cause in line for cause, line in zip(causes, errors, strict=True))
    assert status == 1 and files_in(tmp_path / "out") == {"good.md": f"{LINE}\n"}


def test_a_page_that_goes_on_looping_is_named_and_keeps_what_was_read(convert, tmp_path):
    looping = reciting(tmp_path, [*SAYS_THE_LINE[:2], " again"], then=2)
    status, out, err = convert(text_pdf(tmp_path / "a.pdf"), "--model", looping)
    assert (status, out) == (
        1,
        f"{LINE} again\n",
    ) and "a.pdf, page 1: it is incomplete: the model fell into a loop" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pages", "3-1"], "--pages is '3-1'"),
        (["--to", "pdf"], "invalid choice"),
        (["--batch-size", 0], "is 0"),
    ],
)
def test_bad_arguments_get_one_line(convert, arguments, message):
    status, out, err = convert("a.pdf", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_it_says_what_to_install(convert, monkeypatch):
    monkeypatch.delitem(sys.modules, "paddle_fusion.documents.export", raising=False)
    monkeypatch.setitem(sys.modules, "docling_core.types.doc", None)
    assert convert("a.pdf")[2].endswith('pip install "paddle_fusion[documents]"\n')


def test_the_output_does_not_depend_on_the_batch(convert, tmp_path):
    path = scans(tmp_path / "a.tif", 9)
    outputs = {convert(path, *SHORT, "--to", "doctags", "--batch-size", size)[1] for size in (1, 3, 8)}
    assert len(outputs) == 1 and len(set(outputs.pop().split("<page_break>"))) > 3


def test_field_123_the_first_page_comes_before_the_second_is_encoded(model, tmp_path, submitted):
    results = documents.convert(text_pdf(tmp_path / "a.pdf", [LINE] * 10), model=model)
    assert (next(results).text, submitted) == (f"{LINE}\n", [1])


@pytest.mark.parametrize("change", [None, "input", "model", "option"])
@pytest.mark.parametrize("to_files", [False, True])
def test_a_job_goes_on_unless_something_has_changed(
    convert, tiny_folder, tmp_path, submitted, monkeypatch, change, to_files
):
    path, model = scans(tmp_path / "a.tif", 6), shutil.copytree(tiny_folder, tmp_path / "model")
    arguments = [
        path,
        "--model",
        model,
        *SHORT,
        "--batch-size",
        1,
        *["--output", tmp_path / "out"] * to_files,
    ]
    with monkeypatch.context() as patch:
        advance = LocalReaders.advance

        def interrupted(readers):
            if len(submitted) > 4:
                raise KeyboardInterrupt
            advance(readers)

        patch.setattr(LocalReaders, "advance", interrupted)
        assert convert(*arguments)[0] == 130 and not (tmp_path / "out/a.md").exists()
    if change in ("input", "model"):  # with the size and the time that it had
        changed = path if change == "input" else model / "chat_template.jinja"
        before = changed.stat()
        scans(path, 6, seed=1) if change == "input" else changed.write_text(
            changed.read_text().replace("Assistant", "Assistent")
        )
        os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    arguments += ["--weights", "int8"] * (change == "option")
    submitted.clear()
    resumed = convert(*arguments)[1], files_in(tmp_path / "out")
    assert submitted == ([1, 2, 3, 4, 5, 6] if change else [5, 6])
    assert resumed == (convert(*arguments)[1], files_in(tmp_path / "out")) != ("", {})


def test_a_locked_files_text_is_not_kept_in_the_cache(model, tmp_path, cache):
    results = documents.convert(
        text_pdf(tmp_path / "a.pdf", [LINE] * 2, encrypt="x"), password="x", model=model
    )
    assert next(results).text and files_in(cache) == {}


def command(*arguments):
    return [sys.executable, "-m", "paddle_fusion", "convert", *map(str, arguments)]


@pytest.mark.slow
def test_a_killed_job_leaves_no_half_file_and_goes_on(convert, tiny_folder, tmp_path, submitted):
    arguments = [scans(tmp_path / "a.tif", 200), "--model", tiny_folder, *SHORT]
    with subprocess.Popen(command(*arguments, "--output", tmp_path / "out")) as process:
        while len(list(tmp_path.glob("out/*/*"))) < 60:
            assert process.poll() is None
        process.send_signal(signal.SIGKILL)
    assert not list(tmp_path.glob("out/*.md"))
    convert(*arguments, "--output", tmp_path / "out")
    assert len(submitted) < 150 and files_in(tmp_path / "out") == {"a.md": convert(*arguments)[1]}


@pytest.mark.slow
def test_field_122_redirected_output_is_utf_8(tmp_path):
    arguments = text_pdf(tmp_path / "a.pdf"), "--model", reciting(tmp_path, ["中文"])
    variables = {"PYTHONIOENCODING": "cp1252", "XDG_CACHE_HOME": str(tmp_path)}
    assert subprocess.check_output(command(*arguments), env=os.environ | variables).decode() == "中文\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("files", "pages"), [(1, 1000), (1000, 1)])
def test_memory_does_not_grow_with_pages_or_files(model, tmp_path, monkeypatch, files, pages):
    monkeypatch.setattr("paddle_fusion.documents.pdf.EDGE", 256)
    (tmp_path / "in").mkdir()
    for index in range(files):
        text_pdf(tmp_path / f"in/{index}.pdf", [LINE] * pages)
    resident = [
        int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        for result in documents.convert(tmp_path / "in", output=tmp_path / "out", model=model)
        if LINE in result.text
    ]
    assert len(resident) == 1000 and max(resident) - max(resident[:100]) < 8 * 2**20


def test_other_files_in_a_folder_are_passed_over(convert, model, tmp_path):
    (folder := tmp_path / "in").mkdir()
    content = text_pdf(folder / "no_suffix").read_bytes()
    others = {
        "cars.txt": b"BMW sales" * 9,
        "todo": b"P1 bugs",
        "d.h5": b"\x89HDF\r\n\x1a\n",
        "a.tar": bytes(512) + content,
    }
    for name, start in others.items():
        (folder / name).write_bytes(start)
    assert convert(folder, "--model", model)[:2] == (0, f"{LINE}\n")


def test_two_jobs_share_an_output_folder(model, tmp_path):
    path, out = text_pdf(tmp_path / "a.pdf", [LINE] * 2), tmp_path / "out"
    first, second = (documents.convert(path, to=to, output=out, model=model) for to in ("text", "html"))
    results = [next(first), *second, *first]
    assert not any(x.error for x in results) and set(files_in(out)) == {"a.txt", "a.html"}
