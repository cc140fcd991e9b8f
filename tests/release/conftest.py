"""The release's files, built once from a copy of the working tree, and fresh environments for them."""

import os
import shutil
from pathlib import Path

import pytest

from tests.release.environments import Environment, run

ROOT = Path(__file__).parents[2]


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
    """`build` makes the sdist, and the wheel from that. CI has made them already."""
    if folder := os.environ.get("PADDLE_FUSION_TEST_DIST"):
        return Path(folder)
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
