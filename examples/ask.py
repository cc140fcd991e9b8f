"""Asks a model one question about several images, in one batch.

python examples/ask.py MODEL QUESTION IMAGE...
"""

import sys

from PIL import Image

from paddle_fusion import models
from paddle_fusion.engine import Engine

name, question, *paths = sys.argv[1:]
model = models.load(name)
requests = (model.request(Image.open(path), question, split=False, max_new_tokens=24) for path in paths)
for answer in Engine(model.spec, model.weights).generate(requests):
    print(model.decode(answer.tokens, keep_markup=False).strip())
