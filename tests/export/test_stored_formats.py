"""Checkpoints and programs with packed weights, as format version 1 wrote them."""

from pathlib import Path

import numpy as np
import paddle
import pytest

from tests.ops.helpers import assert_close
from tools.packed_fixture import WEIGHT_DTYPES, PackedBlock, store

STORED = Path(__file__).parent / "packed"
each_weight_dtype = pytest.mark.parametrize("weight_dtype", WEIGHT_DTYPES)


def folder_of(weight_dtype):
    return STORED / (weight_dtype or "shared")


def test_stored_programs_run_in_a_new_process(native, run_python):
    folders = [folder_of(weight_dtype) for weight_dtype in WEIGHT_DTYPES]
    assert all("paddle_fusion_linear" in (folder / "model.json").read_text() for folder in folders)
    assert run_python("-m", "tests.export.replay", "with", *folders).stdout.count("matched") == 10


@each_weight_dtype
def test_stored_checkpoints_load_whole(cpu_only, backend, weight_dtype):
    folder, block = folder_of(weight_dtype), PackedBlock(weight_dtype)
    checkpoint, answers = paddle.load(str(folder / "checkpoint.pdparams")), np.load(folder / "answers.npz")

    assert block.set_state_dict(checkpoint) == ([], [])

    assert list(block.state_dict()) == list(checkpoint)
    for key, value in block.state_dict().items():
        assert_close(value, checkpoint[key], 1e-7)
    with paddle.no_grad():
        assert_close(block(paddle.to_tensor(answers["x17"])), answers["y17"], 2e-5)


@each_weight_dtype
def test_a_new_export_holds_the_same_bytes_of_weights(native, weight_dtype, tmp_path):
    def weights(folder):
        parameters = paddle.jit.load(str(folder / "model")).parameters()
        return sorted((x.shape, str(x.dtype), x.numpy().tobytes()) for x in parameters)

    store(tmp_path, weight_dtype)
    assert weights(tmp_path) == weights(folder_of(weight_dtype))
