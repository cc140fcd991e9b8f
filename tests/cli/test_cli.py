"""`python -m paddle_fusion info | check | bench`."""

import json

import pytest

import paddle_fusion as pf
from paddle_fusion.cli import bench, main
from paddle_fusion.cli.plain import PLAIN
from paddle_fusion.core import dispatch
from paddle_fusion.native import loader
from paddle_fusion.testing.cases import BENCHMARKS, CASES, case, normal, weight
from paddle_fusion.testing.verify import call, inputs_of
from tests.ops.helpers import assert_close, over

ONE_OPERATOR = ("--operator", "SwiGLU", "--dtype", "float32")


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        status = main(arguments)
        out, progress = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out, progress

    return run


def test_as_a_module_it_prints_nothing_but_json(cpu_only, run_python):
    report = json.loads(run_python("-m", "paddle_fusion", "info", "--json").stdout)
    assert report["versions"]["paddle_fusion"] == pf.__version__


def test_info_lists_every_operators_backend(native, cli):
    status, report, _ = cli("info", "--json")
    assert (status, report["isa"], report["native_failure"]) == (0, loader.isa(), None)
    assert set(report["operators"]) == {case.operator for case in CASES}
    assert {choice["backend"] for row in report["operators"].values() for choice in row.values()} == {"cpu"}


def test_info_says_why_a_backend_is_missing(cpu_only, cli, monkeypatch, request):
    monkeypatch.setattr(loader, "failure", lambda: "no compiler")
    request.addfinalizer(dispatch.forget_decisions)
    dispatch.forget_decisions()
    text = cli("info")[1]
    assert "missing: no compiler" in text
    assert "not cpu: no compiler (rms_norm, " in text


def test_info_points_out_idle_cores(cli, monkeypatch, set_threads):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    monkeypatch.delenv("PADDLE_FUSION_NUM_THREADS", raising=False)
    for threads in (1, 2):
        set_threads(threads)
        assert ("PADDLE_FUSION_NUM_THREADS=8" in cli("info")[1]) == (threads == 1)


def test_check_runs_each_chosen_case_with_and_without_gradients(cli):
    status, report, progress = cli("check", *ONE_OPERATOR, "--json")
    count = sum(case.operator == "swiglu" for case in CASES)
    assert (status, report["passed"], report["failed"]) == (0, 2 * count, 0)
    assert progress == f"[0/{count}] checking swiglu\n"


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda y: y * 1.01, "is off by"), (lambda y: 1 / 0, "ZeroDivision")]
)
def test_check_fails_on_a_wrong_or_broken_kernel(cli, monkeypatch, fault, message):
    right = pf.swiglu
    monkeypatch.setattr(pf, "swiglu", lambda **arguments: fault(right(**arguments)))
    status, text, _ = cli("check", *ONE_OPERATOR)
    assert status == 1
    assert "FAILED swiglu model, float32" in text
    assert message in text
    assert cli("check", *ONE_OPERATOR, "--json")[1]["failed"] > 0


def test_check_counts_what_a_forced_backend_declines(native, cli):
    with pf.use_backend("cpu"):
        status, report, _ = cli("check", "--operator", "repetition_penalty", "--json")
    declined = [result for result in report["results"] if result["status"] == "skipped"]
    assert (status, report["failed"]) == (0, 0)
    assert declined
    assert all(result["gradients"] for result in declined)


def test_check_fails_if_a_forced_backend_serves_nothing(cpu_only, cli):
    with pf.use_backend("npu"):
        status, text, _ = cli("check", *ONE_OPERATOR)
    assert (status, "0 passed" in text) == (1, True)


def test_bench_times_both_sides(cli, monkeypatch):
    monkeypatch.setattr(bench, "BENCHMARKS", [case("rms_norm", "tiny", x=normal(2, 8), weight=weight(8))])
    status, report, progress = cli("bench", "--json", "--dtype", "bfloat16")
    (result,) = report["results"]
    assert (status, result["dtype"], progress) == (0, "bfloat16", "[0/1] timing rms_norm\n")
    assert result["speedup"] == pytest.approx(result["plain_ms"] / result["fused_ms"])
    assert f"{result['speedup']:.1f}x" in bench.render(report)


@over(
    [f"{name}-model" for name in PLAIN if name not in ("rope", "masked_softmax")]
    + ["rope-model-equal-heads", "attention-model-grouped", "masked_softmax-trained-mask"]
)
def test_plain_paddle_does_the_same_work(cpu_only, case):
    tensors = inputs_of(case, "float32")
    options = {name: x for name, x in case.options.items() if name != "layout"}
    plain = PLAIN[case.operator](**tensors, **options)
    for found, expected in zip(
        plain if isinstance(plain, tuple) else [plain], call(case, tensors), strict=True
    ):
        assert_close(found, expected)


def test_every_benchmark_has_a_plain_form():
    assert {case.operator for case in BENCHMARKS} == set(PLAIN)


@pytest.mark.parametrize(
    "arguments", [[], ["run"], ["check", "--operator", "conv"], ["bench", "--dtype", "int8"]]
)
def test_bad_arguments_print_the_usage(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: paddle-fusion" in capsys.readouterr().err
