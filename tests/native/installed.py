"""A private copy of the package, laid out as a wheel installs it. Tests damage and rebuild only copies."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def compile_cxx(*arguments, compiler=None):
    command = [*shlex.split(compiler or os.environ.get("CXX") or "c++"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


class Installed:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        self.native = folder / "paddle_fusion/native"
        self.sources = self.native / "custom_ops"
        shutil.copytree(ROOT / "paddle_fusion", folder / "paddle_fusion")
        shutil.copytree(ROOT / "custom_ops", self.sources)

    def start(self, *arguments, prefix=(), **variables):
        """Starts Python on this copy, with a cache of its own."""
        own = {"PYTHONPATH": f"{self.folder}{os.pathsep}{ROOT}", "XDG_CACHE_HOME": self.cache}
        environment = os.environ | {name: str(value) for name, value in (own | variables).items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [*prefix, sys.executable, *arguments], cwd=self.folder, env=environment, **pipes
        )


def finish(process, timeout=1200):
    """The (stdout, stderr) of a process that must succeed."""
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, out[-3000:] + err[-9000:]
    return out, err
