"""The paths of the native libraries and their sources."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

from paddle_fusion.native import build

HERE = Path(__file__).parent
IN_CHECKOUT = not (HERE / "custom_ops").is_dir()  # a wheel ships the sources beside its libraries
SOURCES = HERE.parents[1] / "custom_ops" if IN_CHECKOUT else HERE / "custom_ops"


def kernels_folder() -> Path:
    """A folder of sound kernel libraries. Raises BuildError with the reason if there is none."""
    folder = HERE
    if IN_CHECKOUT and not (HERE / build.KERNELS_RECORD).exists():
        folder = _hidden_install()
    record = build.read_record(folder / build.KERNELS_RECORD)
    if record.get("libraries") != build.kernels_digest(folder):  # a truncated library would crash dlopen
        cause = record.get("failure", "they are missing or damaged")
        raise build.BuildError(f"no native kernels: {cause}; reinstall with a C++ compiler at hand")
    return folder


def is_stale(folder: Path) -> bool:
    """Whether this is a checkout whose sources are not those from which `folder` was built."""
    record = build.read_record(folder / build.KERNELS_RECORD)
    return IN_CHECKOUT and record.get("sources") != build.sources_digest(SOURCES)


def _hidden_install() -> Path:
    """Python started in a checkout imports that, and not what `pip install .` built from it."""
    checkout = SOURCES.parent
    for distribution in metadata.distributions(name="paddle_fusion"):
        folder = Path(str(distribution.locate_file("paddle_fusion/native")))
        if (folder / build.KERNELS_RECORD).exists():
            if is_stale(folder):
                raise build.BuildError(
                    f"the checkout in {checkout} hides the install in {folder.parent}, whose kernels "
                    "were built from other sources; start Python in another folder, or run `pip install -e .`"
                )
            return folder
    raise build.BuildError(f"the checkout in {checkout} has not been built; run `pip install -e .` there")
