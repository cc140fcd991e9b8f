"""The reference is itself checked: against finite differences, against PyTorch, and for its teeth."""

import numpy as np
import pytest

import paddle_fusion as pf
from paddle_fusion.testing.cases import CASES
from paddle_fusion.testing.reference import evaluate, expect, round_to
from paddle_fusion.testing.verify import verify
from tests.ops.helpers import BY_NAME, over


def test_the_reference_and_the_cases_load_without_paddle(run_python):
    script = (
        "import sys; from tools.cuda_harness import cases, reference\n"
        "expected = [reference.expect(case, 'float16') for case in cases.CASES if case.label == 'model']\n"
        "print(len(cases.CASES), 'paddle' in sys.modules)"
    )
    assert run_python("-c", script).stdout.split() == [str(len(CASES)), "False"]


def test_rounding_to_bfloat16_is_to_nearest_even():
    values = np.array([257, 259, 1.003, -np.inf, np.nan, 3.4e38])
    np.testing.assert_array_equal(round_to(values, "bfloat16"), [256, 260, 1, -np.inf, np.nan, np.inf])
    assert round_to(np.float32(259), "bfloat16").tolist() == 260


@over(case for case in CASES if case.label != "blocks")  # too slow, and no formula of its own
def test_gradients_match_finite_differences(case):
    random, arguments = np.random.default_rng(1), case.arrays() | case.options
    outputs, backward = evaluate(case.operator, arguments)
    incoming = [random.standard_normal(y.shape) for y in outputs]
    gradients = backward(*incoming)

    def loss(name, step):
        moved, _ = evaluate(case.operator, arguments | {name: arguments[name] + step})
        return sum((np.where(np.isfinite(y), y, 0) * g).sum() for y, g in zip(moved, incoming, strict=True))

    for name in case.trainable:
        direction = random.standard_normal(arguments[name].shape)
        slope = (loss(name, 1e-6 * direction) - loss(name, -1e-6 * direction)) / 2e-6
        assert (gradients[name] * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-5), name


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x, y: y * 1.0001, "output 0 is off"),
        (lambda x, y: y * float("nan"), "output 0 is off by inf"),
        (lambda x, y: y.astype("float16"), "expected float32"),
        (lambda x, y: y + (x - x.detach()) * 1e-3, "gradient of x is off"),
        (lambda x, y: (x.detach().scale_(1.0, 1e-3), y)[1], "x was changed"),
    ],
)
def test_the_verifier_catches_faults(monkeypatch, fault, message):
    right = pf.swiglu
    monkeypatch.setattr(pf, "swiglu", lambda x, y: fault(x, right(x.clone(), y)))
    verdict = verify(BY_NAME["swiglu-model"], "float32", gradients=True, backend="paddle")
    assert message in " ".join(verdict.faults)


def test_the_verifier_reads_the_cache(monkeypatch):
    right = pf.nn.KVCache.attend_qkv

    def attend_and_spoil(cache, qkv, **options):
        output = right(cache, qkv, **options)
        k, v = cache.keys[:, -1:].clone(), cache.values[:, -1:].clone()
        cache.truncate(cache.length - 1)
        cache.append(k, v * 1.001)
        return output

    monkeypatch.setattr(pf.nn.KVCache, "attend_qkv", attend_and_spoil)
    (fault,) = verify(BY_NAME["append_attention-model"], "float32").faults
    assert fault.startswith("output 2 is off")


@pytest.mark.parametrize("weight_dtype", ["bfloat16", "float16", "int8"])
def test_the_reference_rounds_weights_as_their_format_does(weight_dtype):
    weight = np.array([[127.0, 0.0], [1 + 2**-9 + 2**-12, 0.0]])
    kept = {"bfloat16": 1, "float16": 1 + 2**-9, "int8": 1}[weight_dtype]
    (y,), _ = evaluate("linear", {"x": np.eye(2), "weight_0": weight, "weight_dtype": weight_dtype})
    np.testing.assert_array_equal(y, [[127, 0], [kept, 0]])


def torch_formula(torch, operator, a):
    F = torch.nn.functional
    if operator.endswith("norm"):
        total = a["x"] + a.get("residual", 0)
        if "rms" in operator:
            return F.rms_norm(total, total.shape[-1:], a["weight"], a.get("eps", 1e-6))
        return F.layer_norm(total, total.shape[-1:], a["weight"], a["bias"], a.get("eps", 1e-5))
    if operator == "swiglu":
        return F.silu(a["x"]) * a["y"]
    if operator == "geglu":
        gate, up = a["x"].chunk(2, -1)
        return F.gelu(gate, approximate=a.get("approximate", "tanh")) * up
    if operator == "bias_act":
        return getattr(F, a["activation"])(a["x"] + a["bias"])
    if operator == "masked_softmax":
        return F.softmax(a["x"] * a["scale"] + a["mask"], -1)
    if operator == "linear_cross_entropy":
        logits = (a["hidden"] @ a["weight"]).movedim(-1, 1)
        return F.cross_entropy(logits, a["labels"], reduction=a["reduction"])
    if operator == "rope":
        llama = pytest.importorskip("transformers.models.llama.modeling_llama")
        ids = a["position_ids"]
        return llama.apply_rotary_pos_emb(a["q"], a["k"], a["cos"][ids], a["sin"][ids], unsqueeze_dim=2)[0]
    if operator == "repetition_penalty":
        generation = pytest.importorskip("transformers.generation.logits_process")
        return generation.RepetitionPenaltyLogitsProcessor(a["penalty"])(a["input_ids"], a["logits"])
    q, k, v = (a[name].transpose(1, 2) for name in "qkv")
    bias = pytest.importorskip("torch.nn.attention.bias")
    mask = bias.causal_lower_right(q.shape[2], k.shape[2]) if a.get("causal") else a.get("mask")
    return F.scaled_dot_product_attention(q, k, v, mask, scale=a.get("scale"), enable_gqa=True).transpose(
        1, 2
    )


@pytest.mark.integration
@over(
    [f"{add}{kind}_norm-width-17" for add in ("", "add_") for kind in ("rms", "layer")]
    + [f"bias_act-{name}" for name in ("gelu", "silu", "relu")]
    + ["swiglu-model", "geglu-many-rows", "geglu-exact", "masked_softmax-model", "repetition_penalty-model"]
    + [f"attention-{label}" for label in ("size-72", "tiles-causal", "tiles-padded", "model-bias")]
    + [f"linear_cross_entropy-{reduction}-ignored" for reduction in ("mean", "sum", "none")]
    + ["rope-model-positions"]
)
def test_the_reference_matches_pytorch(case):
    torch = pytest.importorskip("torch")
    expected = expect(case, "float64")
    tensors = {
        name: torch.tensor(x, requires_grad=name in case.trainable) for name, x in expected.inputs.items()
    }
    outputs, backward = evaluate(case.operator, expected.inputs | case.options)
    y = torch_formula(torch, case.operator, tensors | case.options)
    np.testing.assert_allclose(outputs[0], y.detach(), atol=1e-12)
    if case.operator == "repetition_penalty":  # Transformers' gradient counts a repeated id twice
        return
    incoming = np.random.default_rng(0).standard_normal(y.shape)
    y.backward(torch.tensor(incoming))
    gradients = backward(incoming, *map(np.zeros_like, outputs[1:]))
    for name in set(case.trainable) - {"k"} if case.operator == "rope" else case.trainable:
        np.testing.assert_allclose(gradients[name], tensors[name].grad, atol=1e-11)
