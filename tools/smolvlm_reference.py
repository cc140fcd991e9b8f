"""Records what Transformers computes for SmolVLM on PyTorch in float32, so that the tests need no PyTorch.

python -m tools.smolvlm_reference    (needs torch and scikit-image)
"""

from __future__ import annotations

import json
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
import transformers

from examples.smolvlm import DEFAULT_IMAGE, DEFAULT_MODEL, DEFAULT_QUESTION, prompt
from tools import tiny_smolvlm

OUTPUT = Path(__file__).parents[1] / "tests/examples/reference.json"
LOGITS_KEPT = 600  # the largest hundred, and the rest evenly spaced


def record(folder: Path, image: Path, question: str, split: bool, penalty: float) -> dict[str, Any]:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    ids, tiles = prompt.encode(processor, prompt.read_image(image), question, split)
    output = model.generate(
        input_ids=torch.tensor([ids]),
        pixel_values=torch.tensor(tiles[None]),
        do_sample=False,
        max_new_tokens=24,
        repetition_penalty=penalty,
        return_dict_in_generate=True,
        output_logits=True,
    )
    tokens, logits = output.sequences[0, len(ids) :].tolist(), output.logits[0][0]
    spaced = range(0, len(logits), max(len(logits) // (LOGITS_KEPT - 100), 1))
    kept = sorted({*logits.topk(100).indices.tolist(), *spaced})
    return {
        "question": question,
        "split": split,
        "penalty": penalty,
        "tokens": tokens,
        "text": processor.decode(tokens, skip_special_tokens=True),
        "first_logits": {token: round(logits[token].item(), 5) for token in kept},
    }


def main() -> None:
    real, page = prompt.model_folder(DEFAULT_MODEL), Path(str(files("skimage") / "data/page.png"))
    with tempfile.TemporaryDirectory() as scratch:
        tiny = tiny_smolvlm.write(Path(scratch))
        records = {
            "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
            "tiny": record(tiny, DEFAULT_IMAGE, DEFAULT_QUESTION, False, 1.0),
            "tiny_split_penalised": record(tiny, DEFAULT_IMAGE, "Qu'est-ce, ça?", True, 1.5),
            "chelsea": record(real, DEFAULT_IMAGE, DEFAULT_QUESTION, False, 1.0),
            "page": record(real, page, "What is the title of this page?", False, 1.0),
        }
    lines = [f"{json.dumps(name)}: {json.dumps(content)}" for name, content in records.items()]
    OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
