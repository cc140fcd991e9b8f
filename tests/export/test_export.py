"""Saved programs, opened in a new process."""

from pathlib import Path

import pytest

import paddle_fusion as pf
from tools.export_fixture import export

HERE = Path(__file__).parent


def test_native_programs_new_and_old_run_in_a_new_process(native, tmp_path, run_python):
    with pf.use_backend("cpu"):
        export(tmp_path)
    folders = (tmp_path, HERE / "fixture")
    for folder in folders:
        assert "paddle_fusion_attention" in (folder / "model.json").read_text()
    assert run_python("-m", "tests.export.replay", "with", *folders).stdout.count("matched") == 4


@pytest.mark.slow
def test_a_program_saved_on_the_fallback_needs_no_paddle_fusion(cpu_only, tmp_path, run_python):
    with pf.use_backend("paddle"):
        export(tmp_path)
    assert run_python("-m", "tests.export.replay", "without", tmp_path).stdout.count("matched") == 2
