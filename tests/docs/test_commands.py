"""Runs the shell commands of the README and the docs. A command that no rule here covers fails a test.

A command runs as it is typed, unless its rule adds the options that make it quick or says what stands in.
"""

import json
import re
import shutil
from urllib.request import urlopen

import pytest

from paddle_fusion.native.framework import ONLY_CPU_EXISTS
from tests.docs import ocr_models
from tests.docs.conftest import PARAGRAPH, TITLE, served
from tests.docs.figures import SECTIONS, number, outline, tables
from tests.docs.pages import PAGES, README, ROOT, commands, needs, plain_script
from tests.server.conftest import command_running
from tools.paddleocr_vl_folder import V1_6, write
from tools.simulated_device.build import variables

PAGE_OF = {command: page for page in PAGES for command in commands(page.read_text("utf-8"))}
CI_SCRIPT = (ROOT / ".ci/run").read_text()
PROGRAM = r"(paddle-fusion|python -m paddle_fusion)"


def add_package(folder):
    """For the commands that work on a clone's sources, and not on an install."""
    shutil.copytree(ROOT / "paddle_fusion", folder / "paddle_fusion")


def as_typed(command, shell, folder):
    assert shell(command).stdout


def adding(options):
    return lambda command, shell, folder: shell(f"{command} {options}")


def racing_pytorch(command, shell, folder):
    output = shell(f"{command} --quick").stdout
    assert outline(output)[0] == outline(SECTIONS["generation"]["figures"])[0]
    pytorch, float32, *_ = tables(output)[0]
    assert number(float32["Perplexity"]) == pytest.approx(number(pytorch["Perplexity"]), rel=1e-3)


def writing(command, shell, folder):
    """It renews a stored file, here that of the copy."""

    def written():
        return {path: path.stat().st_mtime_ns for path in (folder / "tests").rglob("*.*") if path.is_file()}

    before = written()
    shell(command, PYTHONDONTWRITEBYTECODE="1")
    assert written() != before


def generating(command, shell, folder):
    answer = shell(command, PADDLE_FUSION_NUM_THREADS="").stdout
    if "report.pdf" in command:
        text = json.loads(answer)["text"] if "--json" in command else answer
        assert TITLE in text and PARAGRAPH in text
    elif "a.jpg b.png" in command:
        assert answer.lower().count(TITLE.lower()) == 2
    else:
        assert re.search(r"\bcat\b", answer, re.IGNORECASE)


def converting(command, shell, folder):
    text = shell(command, PADDLE_FUSION_NUM_THREADS="").stdout
    text = (folder / "converted/sample.html").read_text("utf-8") if "--output" in command else text
    assert TITLE in text and PARAGRAPH in text and "86,300" in text and "<loc_" not in text


def serving(command, shell, folder):
    """On a free port. A folder of random weights stands in for PaddleOCR-VL."""
    write(folder / "PaddlePaddle/PaddleOCR-VL-1.6", release=V1_6)
    with command_running(*command.split()[2:], folder=folder) as (process, url):
        with urlopen(f"{url}/models") as reply:
            assert json.load(reply)["data"][0]["id"] in command.split()
        process.terminate()
        assert process.wait(30) == 0


def reading_through_the_server(command, shell, folder):
    variables = ocr_models.variables(home := folder.parent / "paddlex")
    with served(command, home) as command:
        assert "paragraph_title" in shell(command, **variables).stderr


def with_a_simulated_npu(command, shell, folder):
    if not ONLY_CPU_EXISTS:
        pytest.skip("a simulated device must be the only accelerator")
    plugin = {} if "tools.simulated_device" in command else variables("npu")
    if command.endswith("pytest"):  # tests/backends runs the rest
        assert " passed" in shell(f"{command} tests/backends/on_device/test_engine.py", **plugin).stdout
    else:
        options = " --operator rms_norm generation" if command.endswith("check") else ""
        assert "npu" in shell(command + options, **plugin).stdout


def on_two_ranks(command, shell, folder):
    (folder / "script.py").write_text(plain_script(PAGE_OF[command].read_text("utf-8")))
    shell(command, GLOO_SOCKET_IFNAME="lo")
    assert len(list(folder.glob("log/workerlog.*"))) == 2


def without_a_gpu(command, shell, folder):
    """It gets as far as looking for the card. `compute-sanitizer` cannot start without one."""
    add_package(folder)
    done = shell(command.removeprefix("compute-sanitizer "), status=2, CUDA_VISIBLE_DEVICES="")
    assert "no GPU" in done.stderr


def resolving(command, shell, folder):
    """pip prepares the package and resolves every requirement, but leaves this environment as it is.

    Of the build's requirements that takes only setuptools. tests/release installs with them all.
    """
    add_package(folder)
    shell("pip install --target ../backend 'setuptools>=77'")
    backend = str(folder.parent / "backend")
    done = shell(f"{command} --dry-run --no-build-isolation", PIP_QUIET="0", PYTHONPATH=backend)
    assert "Would install" in done.stdout and "does not provide the extra" not in done.stderr


def collecting(command, shell, folder):
    """CI runs these tests in another stage. pytest fails if the command selects none."""
    add_package(folder)
    shell(f"{command} --collect-only")


def recording(command, shell, folder):
    """tests/integrations runs what it records, and compares that with the stored file."""
    shell(f"{command} --help")


def too_long_for_ci(command, shell, folder):
    """The script parses, and its selection finds tests."""
    shell(f"bash -n {command.split()[1]} && pytest --collect-only -m platforms tests/release tests/backends")


# The first pattern that matches the whole command decides.
RULES = {
    r"paddle-fusion generate.*": generating,
    r"paddle-fusion convert.*": converting,
    r"paddle-fusion serve .*": serving,
    r"paddleocr doc_parser .*": reading_through_the_server,
    r"PADDLE_FUSION_DEVICE=npu .*": with_a_simulated_npu,
    rf".*{PROGRAM} bench( --json)?": adding("--operator rms_norm"),
    rf"PADDLE_FUSION_CUDA=1 {PROGRAM} check": adding("--operator rms_norm"),  # with no card, a plain `check`
    rf".*{PROGRAM} (info|check).*": as_typed,
    r"python -m tools.simulated_device .*": as_typed,
    r"pip install [^&]*": resolving,
    r"(python -m )?pytest.*": collecting,
    r"bash .ci/platforms": too_long_for_ci,
    r".* -m paddle.distributed.launch .* script.py": on_two_ranks,
    r".*python tools/check_cuda.py.*": without_a_gpu,
    r"python -m tools.benchmarks.(record )?operators": adding("--quick --threads 1 --only rmsnorm"),
    r"python -m tools.benchmarks.generation": racing_pytorch,
    r"python -m tools.benchmarks.[\w. -]+": adding("--quick"),
    r"python -m tools.accuracy": adding("--only pages --compute float32"),
    r"python -m tools.known_code": recording,
    r"python -m tools.rotary_families": as_typed,
    r"python -m (tools.\w+_reference|tests.native.signatures)": writing,
}


def is_part_of_ci(command):
    """It is the CI script, or one of its lines after any variables."""
    line = re.compile(rf"^ *(\w+=\S+ )*{re.escape(command)}$", re.MULTILINE)
    return command == "bash .ci/run" or bool(line.search(CI_SCRIPT))


def rule_for(command):
    return next((rule for pattern, rule in RULES.items() if re.fullmatch(pattern, command)), None)


@pytest.mark.docs
@pytest.mark.parametrize(
    "command", [pytest.param(x, marks=needs(x)) for x in PAGE_OF if not is_part_of_ci(x)]
)
def test_the_command_runs(command, shell, folder):
    rule_for(command)(command, shell, folder)


def test_something_runs_every_command():
    assert [command for command in PAGE_OF if not (is_part_of_ci(command) or rule_for(command))] == []


def test_ci_installs_and_tests_as_the_readme_says():
    (command,) = [x for x in commands(README.read_text("utf-8")) if "pytest" in x]
    assert command.startswith("pip install") and is_part_of_ci(command)


def test_commands_are_found_in_blocks_and_in_prose():
    page = "Run `A=1 python -m\nx`, not `python`.\n"
    page += "```sh\n# why\ncurl x \\\n-v  # how\n```\n```text\npip y\n```\n"
    assert commands(page) == ["curl x -v", "A=1 python -m x"]
    assert not rule_for("curl x -v") and not is_part_of_ci("curl x -v")
