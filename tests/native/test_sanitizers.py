"""The kernels and both bindings, compiled with AddressSanitizer and UndefinedBehaviorSanitizer."""

import json
import subprocess
import sys

import paddle
import pytest

from paddle_fusion.core.dispatch import OPERATORS
from paddle_fusion.native import build, loader
from tests.native.installed import Installed, compile_cxx, finish

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("native")]

FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all", "-g1"]
# Python and Paddle leak at exit, and Paddle frees an op's attribute names with the wrong `delete`.
OPTIONS = "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0:allocator_may_return_null=1"
TARGETS = sorted({"baseline", *loader.supported_isas()[-1:]})

# A tensor that claims 64 floats and owns 32.
OVERRUN = """
import numpy, paddle, paddle_fusion
owned = numpy.ones(32, "float32")
claimed = numpy.lib.stride_tricks.as_strided(owned, [64])
paddle_fusion.rms_norm(paddle.Tensor(claimed, place=paddle.CPUPlace(), zero_copy=True))
"""


@pytest.fixture(scope="module")
def start_sanitized(tmp_path_factory):
    """Starts Python on a sanitized build of the baseline and of the widest instruction set here."""
    copy = Installed(tmp_path_factory.mktemp("sanitized"))
    flags = {"CMAKE_CXX_FLAGS": " ".join(FLAGS), "CMAKE_CXX_FLAGS_RELEASE": "-O1"}
    # It has DLPack's header. Installed for good, it would add seconds to every `import paddle`.
    headers = tmp_path_factory.mktemp("headers")
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", headers)
    subprocess.run([*pip, "apache-tvm-ffi>=0.1.9"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(headers)
        build.build_kernels(copy.sources, copy.native, PF_CPU_TARGETS=";".join(TARGETS), **flags)
    build.build_custom_ops(
        copy.sources, copy.native, copy.native, **flags | {"CMAKE_CXX_FLAGS_RELEASE": "-O0"}
    )

    runtimes = [  # the sanitizer looks for C++'s exception functions as it starts
        compile_cxx(f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")
    ]
    return lambda *arguments: copy.start(
        *arguments,
        LD_PRELOAD=" ".join(runtimes),
        LD_LIBRARY_PATH=paddle.sysconfig.get_lib(),  # the sanitizer's dlopen ignores Paddle's rpath
        ASAN_OPTIONS=OPTIONS,
        UBSAN_OPTIONS="print_stacktrace=1",
        FLAGS_use_system_allocator=1,  # each tensor is then an allocation of its own
    )


def test_an_overrun_in_a_kernel_is_caught(start_sanitized):
    process = start_sanitized("-c", OVERRUN)
    _, report = process.communicate(timeout=600)
    assert process.returncode != 0
    assert "heap-buffer-overflow" in report and "pf::cpu" in report


def test_every_operator_is_clean(start_sanitized):
    out, _ = finish(start_sanitized("-m", "tests.native.workload"))
    served = [set(line.split()[1:]) for line in out.splitlines()]
    assert served == [set(OPERATORS)] * len(TARGETS)


@pytest.mark.parametrize("rounds", ["200", pytest.param("600", marks=pytest.mark.platforms)])
def test_malformed_arguments_are_clean(start_sanitized, rounds):
    out, _ = finish(start_sanitized("-m", "tests.native.mutate", rounds))
    assert all(op["refused"] for op in json.loads(out).values())
