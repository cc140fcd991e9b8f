"""Fresh environments in which to install: this system's, and Windows under Wine."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

WINE = "/usr/lib/wine/wine64"


def run(*command, cwd, environment=None):
    pipes = {"input": "", "capture_output": True, "text": True, "errors": "replace"}  # Wine needs all three
    done = subprocess.run(command, cwd=cwd, env=environment, timeout=1800, **pipes)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


class Environment:
    """A new virtual environment with a cache of its own. Commands run in its folder."""

    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        run(python, "-m", "venv", folder, cwd=folder.parent)

    def run(self, program, *arguments, **variables):
        inherited = {name: x for name, x in os.environ.items() if not name.startswith(("PYTHON", "PADDLE_"))}
        environment = inherited | variables
        if program != "pip":  # which keeps its downloads where it always does
            environment["XDG_CACHE_HOME"] = str(self.folder / "cache")
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, environment=environment)

    def copy_paddle(self):
        """This process's Paddle and its bytecode: quicker than an install. pip adds what it needs."""
        paddle, (packages,) = distribution("paddlepaddle"), self.folder.glob("lib/*/site-packages")
        for name in ("paddle", f"paddlepaddle-{paddle.version}.dist-info"):
            shutil.copytree(paddle.locate_file(name), packages / name)

    def install(self, *requirements, **variables):
        self.run("pip", "install", "--no-compile", *requirements, **variables)


def conda_python(folder, version, platform="linux-64"):
    options = ("--platform", platform, "--channel", "conda-forge", "--prefix", folder)
    run("micromamba", "create", "--yes", "--quiet", *options, f"python={version}", cwd=folder.parent)
    return folder


def install_for(platform, folder, *requirements):
    """Unpacks wheels of another platform, for Python 3.11."""
    options = ("--platform", platform, "--python-version", "3.11", "--only-binary", ":all:", "--no-compile")
    run(sys.executable, "-m", "pip", "install", *options, "--target", folder, *requirements, cwd=Path.cwd())


class Windows:
    """conda-forge's Python for Windows, under Wine."""

    def __init__(self, folder):
        self.folder = conda_python(folder, "3.11", "win-64")
        # Wine's own C runtime lacks functions that NumPy needs, and a crash must not wait for a debugger.
        self._variables = {"WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d", "WINEDEBUG": "-all"}
        self._variables["WINEPREFIX"] = str(folder / "wine")
        run(WINE, "winecfg", "-v", "win10", cwd=folder, environment=os.environ | self._variables)
        shim = Path(__file__).with_name("bcryptprimitives.cc")
        compiler = (sys.executable, "-m", "ziglang", "c++", "-target", "x86_64-windows-gnu")
        run(*compiler, "-shared", shim, "-o", "bcryptprimitives.dll", cwd=folder)

    def run(self, program, *arguments, **variables):
        start = () if program == "python" else ("-m", program.replace("-", "_"))
        inherited = {name: x for name, x in os.environ.items() if not name.startswith(("PYTHON", "PADDLE_"))}
        environment = inherited | self._variables | variables
        return run(WINE, "python.exe", *start, *arguments, cwd=self.folder, environment=environment)

    def install(self, *requirements):
        """pip reads markers as this system's, so the packages that only Windows needs are named."""
        install_for("win_amd64", self.folder / "Lib/site-packages", *requirements, "colorama", "psutil")
