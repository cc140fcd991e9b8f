"""The kernels' own source on host threads. This proves indexing and reductions, not speed."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.native.installed import compile_cxx
from tools.cuda_harness import SOURCES, cases, interface, reference
from tools.cuda_harness.checks import CHECKS
from tools.cuda_harness.interface import Array, Heads

pytestmark = pytest.mark.slow

FAR = 2**32 + 64  # elements: a 32-bit offset would wrap to 64


class HostMemory:
    stream = None

    def upload(self, data):
        owner = data.copy()
        assert owner.ctypes.data % 16 == 0
        return owner.ctypes.data, owner

    def download(self, owner):
        return owner


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "on_host.so"
    flags = ["-std=c++20", "-O1", "-fPIC", "-shared", "-pthread", "-fno-strict-aliasing"]
    # A GPU faults on a misaligned vector, and so must this.
    traps = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
    includes = [f"-I{Path(__file__).parent / 'shim'}", f"-I{SOURCES}"]
    source = ["-x", "c++", SOURCES / "cuda/kernels.cu"]
    compile_cxx(*flags, *traps, *includes, *source, "-o", path)
    return interface.Library(path)


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("name", CHECKS)
def test_check(library, name, dtype):
    assert CHECKS[name](library, HostMemory(), dtype) == []


def far_rows(width):
    """Two float16 rows FAR apart, in a sparse file."""
    with tempfile.TemporaryFile() as file:
        pages = np.memmap(file, np.float16, "w+", shape=FAR + width)
    rows = np.ndarray((2, width), np.float16, pages, strides=(2 * FAR, 2))
    rows[:] = np.random.default_rng(width).standard_normal(rows.shape)
    return rows


def array(x):
    return Array(x.ctypes.data, interface.DTYPE_NUMBERS[x.dtype.name])


@pytest.mark.parametrize("width", [16, 5])
def test_gated_rows_past_32_bits(library, width):
    rows, out = far_rows(2 * width), np.zeros((2, width), np.float16)
    silu = interface.ACTIVATION_NUMBERS["silu"]
    args = interface.ActivationArgs(
        array(rows), array(rows[:, width:]), Array(), array(out), 2, width, FAR, silu
    )
    library.launch("activation", args, None)
    (exact,), _ = reference.evaluate("swiglu", {"x": rows})
    np.testing.assert_allclose(out, exact, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("size", [16, 6])
def test_rope_rows_past_32_bits(library, size):
    rows, targets = far_rows(3 * size), far_rows(size)
    x, cos, sin = np.split(rows, 3, axis=1)
    source, target = Heads(array(x), 0, FAR), Heads(array(targets), 0, FAR)
    stream = interface.RopeStream(source, target, 1, 1, 0, 0, array(cos), array(sin), 0, FAR, 2, size)
    library.launch("rope", interface.RopeArgs((stream,), 1, batch=1, tokens=2, head_dim=size), None)
    (exact,), _ = reference.evaluate("rope", {"q": x[None, :, None], "cos": cos, "sin": sin})
    np.testing.assert_allclose(targets, exact[0, :, 0], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("size", [16, 6])
def test_pages_past_32_bits(library, size):
    k, v = np.split(far_rows(2 * size), 2, axis=1)
    q, out = np.ones((1, 1, size), np.float16), np.zeros((1, 1, size), np.float16)
    table, lengths = np.array([[1, 0]]), np.array([2])
    heads = Heads(array(q)), Heads(array(k), FAR), Heads(array(v), FAR), Heads(array(out))
    sizes = {"batch": 1, "queries": 1, "heads": 1, "kv_heads": 1, "head_dim": size}
    paging = interface.Paging(array(table), array(lengths), 2, 1, 2)
    args = interface.AttentionArgs(*heads, paging=paging, **sizes, left=interface.UNLIMITED, scale=size**-0.5)
    library.launch("paged_attention", args, None, None)
    pages = {"k_pages": k[:, None, None], "v_pages": v[:, None, None]}
    (exact,), _ = reference.evaluate(
        "paged_attention", {"q": q, **pages, "page_table": table, "kv_lengths": lengths}
    )
    np.testing.assert_allclose(out, exact, rtol=1e-3, atol=1e-6)


def test_a_job_with_no_kernel_is_refused(library):
    values = np.ones(8, np.float32)
    x, sizes = array(values), {"rows": 1, "width": 8}
    relu, silu = (interface.ACTIVATION_NUMBERS[name] for name in ("relu", "silu"))
    normed = (interface.RopeStream(norm=interface.HeadNorm(x)),)
    for kernel, args, reason in [
        ("rope", interface.RopeArgs(normed, 1, head_dim=8, transposed=True), "gradient of a norm"),
        ("rope", interface.RopeArgs(normed, 1, head_dim=264), "too large to normalise"),
        ("paged_attention", interface.AttentionArgs(keys=8), "none for other attention"),
        ("norm", interface.NormArgs(x=x, out=x, centred=True, **sizes), "none for LayerNorm"),
        ("norm", interface.NormArgs(x=x, out=x, bias=x, **sizes), "or a bias"),
        ("norm_grad", interface.NormGradArgs(x=x, bias_grad=x, **sizes), "or a bias"),
        ("activation", interface.ActivationArgs(x=x, out=x, activation=silu, **sizes), "no other activation"),
        (
            "activation",
            interface.ActivationArgs(x, x, out=x, activation=relu, **sizes),
            "no other activation",
        ),
        ("penalty", interface.PenaltyArgs(x, Array(), 2**31, 8, 0, 2.0), "more blocks than a grid holds"),
    ]:
        with pytest.raises(RuntimeError, match=reason):
            library.launch(kernel, args, None, None)
    assert (values == 1).all()
