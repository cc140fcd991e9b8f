"""`python -m paddle_fusion info | check | bench`."""

import json

import pytest

import paddle_fusion as pf
from paddle_fusion.cli import bench, check, main
from paddle_fusion.core import dispatch
from paddle_fusion.native import loader, system
from paddle_fusion.nn import PagedKVCache
from paddle_fusion.testing.cases import CASES
from paddle_fusion.testing.inputs import normal, weight
from paddle_fusion.testing.spec import case
from tests.ops.helpers import BY_NAME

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
    assert set(report["operators"]) == set(dispatch.OPERATORS)
    assert {choice["backend"] for row in report["operators"].values() for choice in row.values()} == {"cpu"}


def test_info_says_why_a_backend_is_missing(cpu_only, cli, monkeypatch, request):
    monkeypatch.setattr(loader, "failure", lambda: "no compiler")
    request.addfinalizer(dispatch.forget_decisions)
    dispatch.forget_decisions()
    text = cli("info")[1]
    assert "missing: no compiler" in text
    assert "not cpu: no compiler (rms_norm, " in text


def test_info_gives_the_threads_beside_the_cpus(cli, monkeypatch, set_threads):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    monkeypatch.setattr(system, "usable_cpus", lambda: 6)
    set_threads(3)
    assert "3, on 6 usable of 8 CPUs" in cli("info")[1]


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


def test_check_fails_if_a_batch_attends_to_the_wrong_keys(cli, monkeypatch):
    arguments = ("check", "--operator", "generation")
    assert cli(*arguments, "--json")[1]["passed"] == 3
    right = PagedKVCache._batch

    def wrong(cache, ends):
        batch = right(cache, ends)
        return batch._replace(page_table=batch.page_table.roll(1, 0))

    monkeypatch.setattr(PagedKVCache, "_batch", wrong)
    status, text, _ = cli(*arguments)
    assert status == 1
    assert all(f"FAILED generation batch, {dtype}" in text for dtype in ("float32", "bfloat16", "float16"))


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


def test_info_check_and_bench_cover_every_operator(cpu_only, backend, cli, monkeypatch):
    small = [BY_NAME["rope-model-equal-heads"]]
    small += [case for case in CASES if case.label == "model" and case.operator != "rope"]
    small[0] = small[0]._replace(options={})  # the baseline knows only the default layout
    monkeypatch.setattr(check, "CASES", small)
    monkeypatch.setattr(bench, "BENCHMARKS", small)
    monkeypatch.setattr(bench, "interleaved", lambda contenders, rounds: dict.fromkeys(contenders, 1.0))
    expected = {(name, backend) for name in dispatch.OPERATORS}

    operators = cli("info", "--json")[1]["operators"]
    assert {
        (name, choice["backend"]) for name, row in operators.items() for choice in row.values()
    } == expected
    for command in ("check", "bench"):
        status, report, _ = cli(command, "--json", "--dtype", "float32")
        assert status == 0
        results = [result for result in report["results"] if not result.get("gradients")]
        model = {("generation", backend)} if command == "check" else set()
        assert {(result["operator"], result["backend"]) for result in results} == expected | model


def test_info_names_the_parts_of_a_composed_operator(cli):
    with pf.use_backend("paddle"):
        operators, text = cli("info", "--json")[1]["operators"], cli("info")[1]
    assert operators["append_attention"]["float32"]["composed_of"] == {
        "rope": "paddle",
        "attention": "paddle",
    }
    assert operators["attention"]["float32"]["composed_of"] == {}
    assert "normed_linear is composed of rms_norm, matmul, swiglu" in text


@pytest.mark.parametrize(
    "arguments", [[], ["run"], ["check", "--operator", "conv"], ["bench", "--dtype", "int8"]]
)
def test_bad_arguments_print_the_usage(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: paddle-fusion" in capsys.readouterr().err
