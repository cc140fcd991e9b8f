"""The native build, which CMake does. Everything else is in pyproject.toml."""

import shutil
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("custom_ops")
NATIVE = Path("paddle_fusion/native")
SCRATCH = Path("build")  # in the tree, so that a compiler cache sees the same relative paths in every copy

# An empty package stands in for the real one, whose import would load the kernels.
sys.modules["paddle_fusion"] = ModuleType("paddle_fusion")
sys.modules["paddle_fusion"].__path__ = [str(NATIVE.parent)]
build = import_module("paddle_fusion.native.build")


class BuildNative(build_ext):
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        folder = NATIVE if in_place else Path(self.build_lib) / NATIVE
        SCRATCH.mkdir(exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        if not in_place:  # the custom ops for another Paddle are built from these
            shutil.rmtree(folder / SOURCES, ignore_errors=True)
            shutil.copytree(SOURCES, folder / SOURCES)
        try:
            build.build_kernels(SOURCES, folder, scratch=SCRATCH)
        except build.BuildError as error:
            return self.warn(f"the kernels were not built, so pure Paddle will serve: {error}")
        try:
            if build.system.HAS_CUSTOM_OPS:
                build.build_custom_ops(SOURCES, folder, folder, scratch=SCRATCH)
        except (build.BuildError, ImportError) as error:
            self.warn(f"the custom ops were not built, so the first import will try again: {error}")


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildNative},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
