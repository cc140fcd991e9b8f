"""The release's files, built once from a copy of the working tree, and fresh environments for them."""

import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd, environment=None):
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


class Environment:
    """A new virtual environment with a cache of its own. Commands run in its folder."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, with_pip=True)

    def run(self, program, *arguments, **variables):
        inherited = {name: x for name, x in os.environ.items() if not name.startswith(("PYTHON", "PADDLE_"))}
        environment = inherited | variables
        if program != "pip":  # which keeps its downloads where it always does
            environment["XDG_CACHE_HOME"] = str(self.folder / "cache")
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, environment=environment)

    def install(self, *requirements, **variables):
        self.run("pip", "install", "--no-compile", *requirements, **variables)


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "environment")
    shutil.rmtree(tmp_path / "environment")  # Paddle takes most of a gigabyte


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the working tree as it stands, without what git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "The working tree"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def distributions(repository, tmp_path_factory):
    """`build` makes the sdist, and the wheel from that."""
    builder = Environment(tmp_path_factory.mktemp("builder"))
    builder.install("build")
    builder.run("pyproject-build", "--outdir", "dist", repository)
    return builder.folder / "dist"


@pytest.fixture
def sdist(distributions):
    (path,) = distributions.glob("*.tar.gz")
    return path


@pytest.fixture
def wheel(distributions):
    (path,) = distributions.glob("*.whl")
    return path
