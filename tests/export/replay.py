"""Runs exported programs through `jit.load` and `paddle.inference`: replay.py with|without FOLDER..."""

import sys

import numpy as np
import paddle
from paddle import inference

if sys.argv[1] == "with":
    import paddle_fusion  # noqa: F401
else:
    sys.modules["paddle_fusion"] = None

for folder in sys.argv[2:]:
    answers = np.load(f"{folder}/answers.npz")
    layer = paddle.jit.load(f"{folder}/model")
    config = inference.Config(f"{folder}/model.json", f"{folder}/model.pdiparams")
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    for length in (3, 17):
        x, expected = paddle.to_tensor(answers[f"x{length}"]), answers[f"y{length}"]
        np.testing.assert_allclose(layer(x).numpy(), expected, rtol=1e-4, atol=2e-5)
        np.testing.assert_allclose(predictor.run([x])[0].numpy(), expected, rtol=1e-4, atol=2e-5)
        print("matched")
