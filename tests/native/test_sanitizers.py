"""The kernels and the binding, compiled with AddressSanitizer and UndefinedBehaviorSanitizer."""

import json
import subprocess

import paddle
import pytest

from paddle_fusion.backends.cpu import KERNELS
from paddle_fusion.native import loader, toolchain
from tests.native.installed import Installed, finish

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("native")]

FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all", "-g1"]
# Python and Paddle leak at exit, and Paddle frees an op's attribute names with the wrong `delete`.
OPTIONS = "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0:allocator_may_return_null=1"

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
    copy, compiler = Installed(tmp_path_factory.mktemp("sanitized")), toolchain.default_compiler()
    isa_flags = {"baseline": []}
    if wider := loader.supported_isas()[1:]:
        isa_flags["avx2"] = toolchain.ISA_FLAGS[wider[-1]]  # it takes the second place, whatever its name
    toolchain.build_kernels(copy.sources, copy.kernels, isa_flags=isa_flags, extra_flags=[*FLAGS, "-O1"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toolchain, "default_compiler", lambda: [*compiler, *FLAGS])
        toolchain.build_binding(copy.sources, copy.kernels, copy.binding)
    toolchain.write_record(copy.native, toolchain.binding_record(copy.native, copy.kernels))

    runtimes = [  # the sanitizer looks for C++'s exception functions as it starts
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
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
    assert served == [set(KERNELS)] * len(loader.supported_isas()[:2])


def test_malformed_arguments_are_clean(start_sanitized):
    out, _ = finish(start_sanitized("-m", "tests.native.mutate", "2000"))
    assert all(op["refused"] for op in json.loads(out).values())
