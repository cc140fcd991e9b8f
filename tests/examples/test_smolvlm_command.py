import json
import shutil
import sys
from subprocess import CompletedProcess

import pytest

from examples import smolvlm as defaults
from examples.smolvlm import DEFAULT_IMAGE
from examples.smolvlm.__main__ import main
from paddle_fusion.cli.generate import SAMPLE_IMAGE, SAMPLE_QUESTION
from paddle_fusion.models.smolvlm import DEFAULT_MODEL


@pytest.fixture
def smolvlm(capsys, monkeypatch, set_threads):
    """Runs the command where PyTorch, and any other module named, cannot be imported."""

    def run(*arguments, without=()):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["smolvlm", *map(str, arguments)])
            for name in ("torch", "transformers", *without):
                patch.setitem(sys.modules, name, None)
            try:
                status = main()
            except SystemExit as stop:
                status = stop.code
        return CompletedProcess(arguments, status, *capsys.readouterr())

    return run


def assert_one_line_error(done, message):
    lines = [line for line in done.stderr.splitlines() if not line.startswith("Loading ")]
    assert done.returncode and not done.stdout
    assert len(lines) == 1 and lines[0].startswith("error: ") and message in lines[0], done.stderr


def test_its_defaults_are_those_of_the_package():
    assert (defaults.DEFAULT_MODEL, defaults.DEFAULT_QUESTION) == (DEFAULT_MODEL, SAMPLE_QUESTION)
    assert DEFAULT_IMAGE.read_bytes() == SAMPLE_IMAGE.read_bytes()


def test_it_is_unsplit_and_drops_markup(smolvlm, tiny_folder, reference):
    done = smolvlm("--model", tiny_folder)
    assert done.stdout.startswith(reference["tiny"]["text"].rstrip("\ufffd"))
    assert "1 image tile" in done.stderr and "cut at 128 token(s)" in done.stderr


def test_every_flag(run_python, tiny_folder, reference):
    case = reference["tiny_split_penalised"]
    done = run_python(
        *("-X", "utf8", "-m", "examples.smolvlm"),
        *(DEFAULT_IMAGE, "--split-image", case["question"], "--model", tiny_folder, "--weights", "Float32"),
        *("--repetition-penalty", case["penalty"], "--max-new-tokens", len(case["tokens"])),
    )
    assert done.stdout == case["text"].rstrip("\ufffd") + "\n"
    for note in ("float32 weights", "5 image tile", "First token after", "tokens/s", " served "):
        assert note in done.stderr


def test_compute_alone_picks_the_weights(smolvlm, tiny_folder):
    done = smolvlm("--model", tiny_folder, "--compute", "INT8", "--max-new-tokens", 2)
    assert "int8 weights" in done.stderr and "tokens/s" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.png"], "cannot read the image absent.png: No such file"),
        (["pyproject.toml"], "cannot read the image pyproject.toml"),
        (["tests"], "cannot read the image tests"),
        (["--model", "./absent/model/folder"], "./absent/model/folder is no folder"),
        (["--model", "tests"], "tests has no config.json"),
        (["--max-new-tokens", "0"], "--max-new-tokens is 0"),
        (["--repetition-penalty", "0"], "--repetition-penalty is 0"),
        (["--repetition-penalty", "nan"], "--repetition-penalty is nan"),
        (["--compute", "int4"], "invalid choice: 'int4'"),
        (["--compute", "int8", "--weights", "float32"], "--compute is int8 and --weights is float32"),
        (["--weights", "int4"], "invalid choice: 'int4'"),
    ],
)
def test_bad_arguments(smolvlm, arguments, message):
    assert_one_line_error(smolvlm(*arguments), message)


def test_a_truncated_image(smolvlm, tmp_path):
    (tmp_path / "cut.png").write_bytes(DEFAULT_IMAGE.read_bytes()[:5000])
    assert_one_line_error(smolvlm(tmp_path / "cut.png"), "cannot read the image")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", json.dumps({"model_type": "gpt2"}), "is a gpt2 model; expected a SmolVLM"),
        ("model.safetensors", "half a download", "model.safetensors: "),
    ],
)
def test_a_bad_model_folder(smolvlm, tiny_folder, tmp_path, file, content, message):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / file).write_text(content)
    assert_one_line_error(smolvlm("--model", folder), message)


def test_says_what_to_install(smolvlm):
    assert_one_line_error(smolvlm(without=["huggingface_hub"]), '".[cpu,examples]"')


@pytest.mark.model
def test_with_no_arguments(smolvlm, native):
    done = smolvlm()
    assert done.stdout == "A cat is present.\n"
    assert "Backend cpu served" in done.stderr and "Backend paddle" not in done.stderr
