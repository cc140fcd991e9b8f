"""`compute_dtype`, on each unit that this CPU has, and where float32 has to serve."""

import threading

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.native import loader
from paddle_fusion.testing.verify import to_array
from tests.ops.helpers import assert_close, randn, tensor

FEATURES = {
    "baseline": None,
    "avx2": "avx2",
    "avx_vnni": "avx_vnni",
    "avx512bw": "avx512bw",
    "avx512_vnni": "avx512_vnni",
    "avx512_bf16": "avx512_bf16",
    "amx": "amx",
    "dotprod": "asimddp",
    "i8mm": "i8mm",
    "bfmmla": "bf16",
}
CAPS = [cap for cap, feature in FEATURES.items() if feature in (None, *loader.cpu_features())]
narrow = pytest.mark.parametrize("compute", ["bfloat16", "int8"])


@pytest.fixture(params=CAPS)
def cap(request, set_isa):
    set_isa(request.param)
    return request.param


def layer_of(weight, compute, **options):
    return pf.nn.FusedLinear(tensor(weight), compute_dtype=compute, **options)


def product(x, weight, compute):
    return layer_of(weight, compute)(tensor(x)).numpy()


def heavy_tailed(*shape, seed=0):
    return np.random.default_rng(seed).standard_t(2, shape).astype("float32")


def test_a_cap_forces_its_unit(cap):
    units = loader.matrix_units()
    assert set(units.values()) == {None} if cap in ("baseline", "avx512bw") else cap in units.values()


@narrow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (2, 129, 17), (7, 300, 70), (200, 1100, 150)])
def test_a_linear_keeps_its_stated_bound(cap, compute, dtype, m, k, n):
    layer, x = layer_of(heavy_tailed(k, n) / k, compute), tensor(heavy_tailed(m, k, seed=1), dtype)
    exact, weight = to_array(x).astype("float64"), layer.weight.numpy().astype("float64")
    if compute == "bfloat16":
        rounding = np.abs(exact) * 2.0**-8
    else:
        largest = np.maximum.reduceat(np.abs(exact), np.arange(0, k, 128), axis=1)
        rounding = largest.repeat(128, axis=1)[:, :k] / (62 if cap == "avx2" else 254)
    last_bit = {"float32": 0, "bfloat16": 2.0**-8, "float16": 2.0**-11}[dtype]
    bound = (rounding + 1e-6 * np.abs(exact)) @ np.abs(weight)
    error = np.abs(to_array(layer(x)) - exact @ weight)
    assert (error <= bound + last_bit * (np.abs(exact @ weight) + bound) + 1e-7).all()


@narrow
def test_only_a_unit_changes_the_answer(cap, compute):
    x, weight = randn(9, 200), heavy_tailed(200, 40)
    wide = layer_of(weight, None, weight_dtype=compute)
    assert_close(layer_of(weight, compute).weight, wide.weight, 0)
    same = np.array_equal(layer_of(weight, compute)(x).numpy(), wide(x).numpy())
    assert same == (loader.matrix_units()[compute] is None)


@narrow
def test_a_layer_outlives_its_unit(set_isa, compute):
    x, weight = randn(9, 200), heavy_tailed(200, 40)
    layer = layer_of(weight, compute)
    expected = x.numpy().astype("float64") @ layer.weight.numpy()
    with pf.use_backend("paddle"):
        assert_close(layer(x), expected, 1e-4)
    set_isa("baseline")
    assert_close(layer(x), expected, 1e-4)


@pytest.mark.parametrize(
    "mode",
    [{}, *({"weight_dtype": d} for d in ("float32", "bfloat16", "float16", "int8"))]
    + [{"compute_dtype": d} for d in ("bfloat16", "int8")],
    ids=str,
)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(cap, set_threads, mode):
    x, norm = tensor(heavy_tailed(150, 900)), pf.nn.RMSNorm(900)
    first = pf.nn.FusedLinear(randn(900, 540), randn(540), activation="swiglu", **mode)
    second = pf.nn.FusedLinear(randn(270, 900), **mode)
    with paddle.no_grad():
        set_threads(1)
        whole = first(x, x, norm, second).numpy()
        for threads, rows in zip([2, 3, 1] * 4, (1, 2, 5, 6, 7, 13, 33, 64, 96, 97, 150), strict=False):
            set_threads(threads)
            assert np.array_equal(first(x[-rows:], x[-rows:], norm, second).numpy(), whole[-rows:]), rows


@narrow
@pytest.mark.parametrize("kind", [pf.nn.RMSNorm, paddle.nn.LayerNorm])
def test_joining_the_norm_and_the_next_layer_changes_no_bit(cap, compute, kind):
    x, norm = tensor(heavy_tailed(40, 200)), kind(200)
    first = layer_of(heavy_tailed(200, 300), compute, activation="gelu")
    second = layer_of(heavy_tailed(300, 200), compute)
    with paddle.no_grad():
        normed = norm(x) if kind is pf.nn.RMSNorm else pf.layer_norm(x, norm.weight, norm.bias)
        assert np.array_equal(first(x, x, norm, second).numpy(), second(first(normed), x).numpy())


def test_case_33_a_tiny_column_keeps_its_scale(cap):
    found = product([[1, 1]], [[1e-30, 0, 1], [1e-30, 0, 1]], "int8")
    np.testing.assert_allclose(found, [[2e-30, 0, 2]], rtol=1e-6)


@pytest.mark.parametrize("rows", [1, 5])
def test_case_39_pairs_of_products_do_not_saturate(cap, rows):
    np.testing.assert_allclose(product(np.ones((rows, 64)), [[1, -1]] * 64, "int8"), [[64, -64]] * rows, 1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_no_four_inputs_saturate_however_they_round(cap, sign):
    """Inputs of one sign meet the extreme weights. A sum that left 16 bits would be off by its whole size."""
    random = np.random.default_rng(0)
    x = sign * random.uniform(0.9, 1, (600, 128)) * (random.random((600, 128)) < random.random((600, 1)))
    x[:, :4] = sign
    weight = np.tile([1.0, -1], (128, 1))
    np.testing.assert_allclose(product(x, weight, "int8"), x @ weight, 0.02)


def test_case_40_one_large_channel_leaves_the_rest(cap):
    np.testing.assert_allclose(product([[1000] + [1] * 255], [[0]] + [[1]] * 255, "int8"), [[255]], 1e-6)


def test_case_41_a_neighbour_does_not_change_a_scale(cap):
    x, weight = np.array([[0.01] * 64, [1000] * 64]), np.ones((64, 1))
    both = product(x, weight, "int8")
    np.testing.assert_allclose(both, [[0.64], [64000]], 1e-6)
    assert both.tolist() == [product(row, weight, "int8").tolist() for row in x]


@narrow
def test_case_42_any_thread_and_after_onednn(cap, compute):
    layer, x, found = layer_of(np.ones((64, 32)), compute), paddle.ones([32, 64]), []
    thread = threading.Thread(target=lambda: found.append(layer(x).numpy()))
    thread.start()
    thread.join()
    paddle.matmul(paddle.ones([5, 40]), paddle.ones([40, 9]))
    np.testing.assert_allclose([found[0], layer(x).numpy()], 64, 1e-6)


@narrow
def test_case_43_an_odd_share_of_rows(cap, compute, set_threads):
    set_threads(2)
    rows, columns = np.arange(1, 4)[:, None], np.arange(1, 7)
    found = product(rows.repeat(64, 1), np.tile(columns, (64, 1)), compute)
    np.testing.assert_allclose(found, 64 * rows * columns, 1e-6)


@narrow
def test_nan_and_infinity_reach_their_own_row_only(cap, compute):
    x, weight = np.ones((5, 200)), np.tile([1.0, -1, 0], (200, 1))
    x[0, 3], x[1, 150], x[2, [0, 199]], x[3, [1, 2]] = np.nan, np.inf, [np.inf, -np.inf], -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(product(x, weight, compute), x @ weight, 1e-6)


@narrow
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_scale_of_the_input_does_not_matter(cap, compute, size):
    np.testing.assert_allclose(product(np.full((2, 130), size), np.ones((130, 1)), compute), 130 * size, 4e-3)


@narrow
def test_a_gradient_is_computed_in_float32(native, compute):
    weight, found = heavy_tailed(70, 32), []
    for mode in (compute, None):
        x = randn(1, 40, 70, trainable=True)
        y = layer_of(weight, mode, weight_dtype=compute)(x)
        heads = y.reshape([1, 40, 2, 16]) / 30
        out = pf.attention(heads, heads, heads, compute_dtype=mode)
        out.square().sum().backward()
        found.append((y, out, x.grad))
    for ours, expected in zip(*found, strict=True):
        assert_close(ours, expected, 1e-4)


def softmax_attention(q, k, v, visible):
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    weights = np.exp(scores) * visible
    return np.einsum("bhqk,bkhd->bqhd", weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300), v)


@narrow
@pytest.mark.parametrize(
    ("queries", "keys", "size"), [(70, 70, 64), (131, 301, 72), (40, 9, 17), (33, 97, 200)]
)
@pytest.mark.parametrize("sight", ["all", "causal", "window", "mask"])
def test_attention_stays_near_float64(cap, compute, queries, keys, size, sight):
    q, k, v = randn(2, queries, 4, size), randn(2, keys, 2, size, seed=1), randn(2, keys, 2, size, seed=2)
    behind = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    scattered = np.random.default_rng(0).random(behind.shape) < 0.3
    visible, options = {
        "all": (True, {}),
        "causal": (behind >= 0, {"causal": True}),
        "window": ((behind >= -2) & (behind <= 37), {"window": (37, 2)}),
        "mask": (scattered, {"mask": paddle.to_tensor(scattered)}),
    }[sight]
    expected = softmax_attention(*(x.numpy().astype("float64") for x in (q, k, v)), visible)
    error = np.abs(pf.attention(q, k, v, compute_dtype=compute, **options).numpy() - expected)
    assert error.max() < 0.05 and error.mean() < 0.004


@narrow
def test_every_attention_takes_the_same_arithmetic(cap, compute):
    q, k, v = (randn(1, 80, 2, 32, seed=seed) for seed in range(3))
    dense = pf.attention(q, k, v, causal=True, compute_dtype=compute).numpy()
    packed = pf.attention_varlen(
        q[0], k[0], v[0], paddle.to_tensor([0, 80]), causal=True, compute_dtype=compute
    )
    cache = pf.nn.KVCache(1, 2, 32)
    cached = cache.attend_qkv(paddle.concat([q, k, v], 2).flatten(2), num_heads=2, compute_dtype=compute)
    for found in (packed, cached, cache.attend(q, compute_dtype=compute)):
        assert np.array_equal(found.numpy().ravel(), dense.ravel())
    units = loader.matrix_units()
    wide = pf.attention(q, k, v, causal=True).numpy()
    assert np.array_equal(dense, wide) == (not units["bfloat16"] and not units[compute])


@narrow
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("which", range(3))
def test_attention_spoils_the_outputs_that_float32_spoils(cap, compute, poison, which):
    qkv = [randn(1, 70, 2, 16, seed=seed) for seed in range(3)]
    qkv[which][0, 41, 1, 5] = poison
    finite = [np.isfinite(pf.attention(*qkv, compute_dtype=mode).numpy()) for mode in (compute, None)]
    assert finite[0][:, :, 0].all() and not (finite[0] & ~finite[1]).any() and not finite[1].all()


@pytest.mark.parametrize("spelling", ["INT8", "Int8", paddle.int8])
def test_compute_dtype_alone_picks_the_weights(spelling):
    layer = pf.nn.FusedLinear.from_linear(paddle.nn.Linear(4, 4), compute_dtype=spelling)
    assert (layer.weight_dtype, layer.compute_dtype) == ("int8", "int8")


def test_float32_is_the_default_by_name():
    layer = layer_of(np.ones((2, 2)), "float32", weight_dtype="int8")
    assert (layer.weight_dtype, layer.compute_dtype) == ("int8", None)


USES = {
    "linear": lambda **mode: pf.nn.FusedLinear(randn(4, 4), **mode),
    "siglip": lambda **mode: pf.nn.SiglipAttention(4, 2).pack(**mode),
    "patch": lambda **mode: pf.patch(paddle.nn.Linear(4, 4), **mode),
}


@pytest.mark.parametrize(
    "use", [*USES.values(), lambda **mode: pf.attention(*[randn(1, 2, 1, 4)] * 3, **mode)]
)
@pytest.mark.parametrize("unknown", ["int4", "float16", "", 8, False])
def test_an_unknown_compute_dtype_is_named(use, unknown):
    with pytest.raises(ValueError, match=r"compute_dtype is .*expected one of None, 'bfloat16', 'int8'"):
        use(compute_dtype=unknown)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize(
    ("stored", "compute"), [("float32", "int8"), ("int8", "bfloat16"), ("bfloat16", "int8")]
)
def test_a_contradiction_names_both_arguments(use, stored, compute):
    with pytest.raises(ValueError, match=f"compute_dtype is '{compute}' and weight_dtype is '{stored}'"):
        use(weight_dtype=stored, compute_dtype=compute)


def test_a_second_layer_of_another_width_is_named():
    with pytest.raises(ValueError, match="the second layer reads 5 channels; expected the first's 3"):
        pf.nn.FusedLinear(randn(4, 3))(randn(2, 4), then=pf.nn.FusedLinear(randn(5, 2)))


@narrow
def test_an_exported_program_holds_panels_and_computes_in_float32(native, compute, tmp_path):
    weight, x = heavy_tailed(128, 40), randn(3, 128)
    model = paddle.nn.Sequential(layer_of(weight, compute, activation="swiglu"))
    model.eval()
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([None, 128])])
    expected = layer_of(weight, None, weight_dtype=compute, activation="swiglu")(x)
    assert_close(paddle.jit.load(str(tmp_path / "model"))(x), expected, 1e-6)
