"""The native build. Everything else is in pyproject.toml."""

import runpy
import shutil
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path("custom_ops")
NATIVE = Path("paddle_fusion/native")


class BuildNative(build_ext):
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        folder = NATIVE if in_place else Path(self.build_lib) / NATIVE
        folder.mkdir(parents=True, exist_ok=True)
        if not in_place:  # another Paddle rebuilds the binding from these
            shutil.copytree(SOURCES, folder / SOURCES, dirs_exist_ok=True)
        if failure := runpy.run_path(str(NATIVE / "toolchain.py"))["build_all"](SOURCES, folder):
            self.warn(f"the native build failed, so pure Paddle will serve: {failure}")


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]  # the libraries use no Python API


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(distclass=NativeDistribution, cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel})
