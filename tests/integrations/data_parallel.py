"""One rank of a job that trains a stock and a patched model under `paddle.DataParallel`."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle

import paddle_fusion as pf
from tests.integrations import tiny


def train(model, rank):
    model.train()
    parallel, random = paddle.DataParallel(model), np.random.default_rng(rank)
    optimizer, losses = paddle.optimizer.SGD(0.1, parameters=parallel.parameters()), []
    with pf.record_backends() as served:
        for _ in range(4):
            ids = paddle.to_tensor(random.integers(10, 128, [2, 20]))
            loss = parallel(ids, labels=ids)[0]
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            losses.append(loss.item())
    weights = np.concatenate([x.numpy().ravel() for x in model.parameters()]).tolist()
    return {"losses": losses, "weights": weights, "fused": ("linear_cross_entropy", "cpu") in served}


if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    rank = paddle.distributed.get_rank()
    models = {
        "stock": tiny.build(tiny.formers_llama),
        "patched": tiny.patched(tiny.build(tiny.formers_llama)),
    }
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps({k: train(x, rank) for k, x in models.items()}))
