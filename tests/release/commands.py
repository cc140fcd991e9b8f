"""What an installed package must be able to do."""

import json
from pathlib import Path

REFERENCE = Path(__file__).parents[1] / "examples/reference.json"


def check(environment, *options, **variables):
    """Runs `check`. Returns its report, the backends that served, and what the package said on stderr."""
    done = environment.run("python", "-m", "paddle_fusion", "check", "--json", *options, **variables)
    report = json.loads(done.stdout)
    assert report["passed"] > 0 and report["failed"] == report["skipped"] == 0
    said = [line for line in done.stderr.splitlines() if "paddle_fusion" in line]
    return report, {result["backend"] for result in report["results"]}, said


def assert_native(report):
    assert report["native_failure"] is None
    typical = [
        result for result in report["results"] if result["case"] == "model" and not result["gradients"]
    ]
    assert {result["backend"] for result in typical} == {"cpu"}


def assert_generates(environment, **variables):
    """The command, on the wheel's own photograph, answers as Transformers does."""
    from tools import tiny_smolvlm

    case = json.loads(REFERENCE.read_text())["tiny"]
    model = tiny_smolvlm.write(environment.folder / "tiny")
    options = ("--model", model, "--max-new-tokens", "7", "--json")  # the eighth token is markup
    answer = json.loads(environment.run("paddle-fusion", "generate", *options, **variables).stdout)
    assert str(environment.folder.resolve()) in answer["input"].replace("\\", "/") and answer["tokens"] == 7
    assert answer["text"] and case["text"].startswith(answer["text"])
