"""PDFs, and a tiny model that says what it is told to."""

import json

import numpy as np
from PIL import Image, ImageDraw
from reportlab.pdfgen.canvas import Canvas
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tools import tiny_smolvlm

LINE = "The harbour handled more ships this year than ever before."


def text_pdf(path, texts=(LINE,), size=(300, 400), turn=0, **options):
    """A page for each text, in 9 pt type that is turned anticlockwise."""
    canvas = Canvas(str(path), size, **options)
    for text in texts:
        if turn:
            canvas.translate(size[0] / 2, size[1] / 2)
            canvas.rotate(turn)
            canvas.translate(-size[0] / 2, -size[1] / 2)
        lines = canvas.beginText(20, size[1] - 60)
        lines.setFont("Helvetica", 9)
        lines.textLines(text)
        canvas.drawText(lines)
        canvas.showPage()
    canvas.save()
    return path


def reciting(parent, pieces, then=None):
    """Whatever it is shown, it says these pieces, each one token. Then it stops, or goes to a piece."""
    folder = tiny_smolvlm.write(parent / "reciting")
    tokenizer, weights = (
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        load_file(folder / "model.safetensors"),
    )
    tokenizer.add_tokens([x for x in pieces if tokenizer.token_to_id(x) is None])
    ids, shape = [*map(tokenizer.token_to_id, pieces)], (tokenizer.get_vocab_size(), tiny_smolvlm.TEXT)
    # A token's embedding names its place among the pieces, from 1, and the head maps that to the next one.
    embedding, head = np.zeros(shape, "float32"), np.zeros(shape, "float32")
    embedding[:, 0], embedding[ids, 0], embedding[ids, range(1, len(ids) + 1)] = 1, 0, 1
    head[[*ids, 257 if then is None else ids[then]], range(len(ids) + 1)] = 9
    weights |= {name: x * 0 for name, x in weights.items() if "o_proj" in name or "down_proj" in name}
    weights |= {"model.text_model.embed_tokens.weight": embedding, "lm_head.weight": head}
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["vocab_size"] = len(head)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(weights, folder / "model.safetensors")
    return folder


def faded_scan(text, depth, grain):
    """A grey sheet whose print is `depth` levels darker than the paper."""
    sheet = Image.new("L", (1000, 1400), 240)
    ImageDraw.Draw(sheet).multiline_text((90, 90), text, 240 - depth, font_size=26)
    noise = np.random.default_rng(0).normal(0, grain, (1400, 1000))
    return Image.fromarray((np.asarray(sheet) + noise).clip(0, 255).astype("uint8")).convert("RGB")
