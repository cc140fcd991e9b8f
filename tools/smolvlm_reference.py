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
from PIL import Image

from paddle_fusion.cli.generate import SAMPLE_IMAGE, SAMPLE_QUESTION
from paddle_fusion.models import DEFAULT_MODEL
from paddle_fusion.models.folder import model_folder
from tools import tiny_smolvlm

OUTPUT = Path(__file__).parents[1] / "tests/examples/reference.json"
GRANITE = "ibm-granite/granite-docling-258M"
LOGITS_KEPT = 600  # the largest hundred, and the rest evenly spaced


def record(folder: Path, image: Path, question: str, split: bool, penalty: float) -> dict[str, Any]:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(image)], do_image_splitting=split, return_tensors="np")
    ids, tiles = inputs["input_ids"][0].tolist(), inputs["pixel_values"][0]
    output = model.generate(
        input_ids=torch.tensor([ids]),
        pixel_values=torch.tensor(tiles[None]),
        do_sample=False,
        use_cache=True,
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
    real, page = model_folder(DEFAULT_MODEL), Path(str(files("skimage") / "data/page.png"))
    with tempfile.TemporaryDirectory() as scratch:
        tiny = tiny_smolvlm.write(Path(scratch))
        records = {
            "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
            "tiny": record(tiny, SAMPLE_IMAGE, SAMPLE_QUESTION, False, 1.0),
            "tiny_split_penalised": record(tiny, SAMPLE_IMAGE, "Qu'est-ce, ça?", True, 1.5),
            "chelsea": record(real, SAMPLE_IMAGE, SAMPLE_QUESTION, False, 1.0),
            "page": record(real, page, "What is the title of this page?", False, 1.0),
            "granite": record(model_folder(GRANITE), page, "Convert this page to docling.", False, 1.0),
        }
    lines = [f"{json.dumps(name)}: {json.dumps(content)}" for name, content in records.items()]
    OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
