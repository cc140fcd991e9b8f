from pathlib import Path

from paddle_fusion.cli.generate import SAMPLE_IMAGE

EXAMPLE = Path(__file__).parents[2] / "examples/ask.py"


def test_it_answers_as_transformers_does(run_python, tiny_folder, reference):
    case = reference["tiny"]
    done = run_python("-X", "utf8", EXAMPLE, tiny_folder, case["question"], SAMPLE_IMAGE, SAMPLE_IMAGE)
    assert done.stdout == f"{case['text']}\n" * 2
