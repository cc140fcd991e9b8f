"""Every operator under `to_static(full_graph=True)`, with batch and length unknown."""

import paddle
import pytest
from paddle import inference

import paddle_fusion as pf
from paddle_fusion.ops.blockwise import blocks
from paddle_fusion.testing import verify
from tests.ops.helpers import assert_close, is_native, over, randn
from tests.ops.test_gradients import IN_PLACE

pytestmark = pytest.mark.usefixtures("cpu_only")
NAMES = [
    *(f"{norm}-model" for norm in ("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm")),
    *("swiglu-model", "swiglu-model-merged", "geglu-exact", "bias_act-relu", "rms_norm-no-weight"),
    *("rope-model", "rope-model-positions", "rope-pairs-10-of-17", "rope-ids-rank-1", "rope-q-alone"),
    *("rope_qkv-model", "rope_qkv-key-tables", "attention-model-grouped", "attention-model-decode"),
    *("attention-tiles-padded", "attention-tiles-window", "attention-softcap", "attention-blind-rows"),
    *("attention-model-bhsd", "attention_varlen-unequal", "attention_varlen-trailing-rows"),
    *(
        "linear_cross_entropy-model",
        "linear_cross_entropy-none-ignored",
        "gated_delta_rule-model",
        "gated_delta_rule-many-chunks",
        "causal_conv1d-model",
        "causal_conv1d-from-zeros",
        "gated_rms_norm-no-weight",
        "masked_softmax-model",
        "masked_softmax_-bool",
        "repetition_penalty-model",
        "repetition_penalty_-model",
    ),
]


def unknown_sizes(case, name, x):
    """Everything is unknown but channels and heads."""
    if name in ("mask", "position_ids", "input_ids", "labels") or name.startswith("cu_seqlens"):
        return [None] * x.ndim
    if name == "weight":
        return x.shape
    if name == "state":
        return [None, *x.shape[1:]]
    layout = "shd" if "varlen" in case.operator else case.options.get("layout", "bshd")
    heads = layout.index("h") if x.ndim == len(layout) else None
    return [size if axis in (heads, x.ndim - 1) else None for axis, size in enumerate(x.shape)]


class Model(paddle.nn.Layer):
    def __init__(self, case, names, eager_call=verify.call):
        super().__init__()
        self.case, self.names, self.call = case, names, eager_call

    def forward(self, inputs):
        first = self.prepare(inputs[0])
        outputs = self.call(self.case, {name: inputs[i] if i else first for i, name in enumerate(self.names)})
        return [first] if self.case.operator.endswith("_") else outputs

    def prepare(self, x):
        return x.clone() if self.case.operator.endswith("_") else x


class WithParameter(Model):
    """Paddle Inference 3.0 needs a parameter. The product is also a tensor that its passes may overwrite."""

    def __init__(self, case, names):
        super().__init__(case, names)
        self.one = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(1))

    def prepare(self, x):
        return x * self.one


def compile_case(case, tensors, model=Model):
    specs = [
        paddle.static.InputSpec(unknown_sizes(case, name, x), x.dtype, name, x.stop_gradient)
        for name, x in tensors.items()
    ]
    return paddle.jit.to_static(model(case, list(tensors)), input_spec=[specs], full_graph=True)


def write_back(case, tensors, outputs):
    if case.operator.endswith("_"):
        next(iter(tensors.values()))[...] = outputs[0]
    return outputs


def compiled_call(case, tensors):
    return write_back(case, tensors, compile_case(case, tensors)(list(tensors.values())))


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.setattr(verify, "call", compiled_call)
    monkeypatch.setattr(blocks, "_BLOCK_SCORES", 1)


@over(NAMES)
def test_forward_and_backward(backend, case):
    gradients = backend == "paddle" or is_native(case, gradients=True)
    verdict = verify.verify(case, "float32", gradients=gradients)
    assert (verdict.faults, verdict.backends) == ((), (backend,))


@over(NAMES)
def test_paddle_inference_and_its_optimisations_keep_the_result(backend, case, monkeypatch, tmp_path):
    def predicted_call(case, tensors):
        with paddle.no_grad():
            paddle.jit.save(compile_case(case, tensors, WithParameter), str(tmp_path / "model"))
        config = inference.Config(str(tmp_path / "model.json"), str(tmp_path / "model.pdiparams"))
        config.disable_glog_info()
        predictor = inference.create_predictor(config)
        outputs = predictor.run([tensors[name] for name in predictor.get_input_names()])
        return write_back(case, tensors, outputs)

    monkeypatch.setattr(verify, "call", predicted_call)
    assert verify.verify(case, "float32").faults == ()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@over(["add_rms_norm-float32-weight", "swiglu-model-merged", "rope_qkv-model", "attention-model-padded"])
def test_16_bit_dtypes(backend, case, dtype):
    assert verify.verify(case, dtype, gradients=True).faults == ()


@over(["gated_delta_rule-packed-from-zeros", "causal_conv1d-packed"])
def test_only_the_kernels_scan_packed_sequences(backend, case):
    if backend == "cpu":
        assert verify.verify(case, "float32", gradients=True).faults == ()
    else:
        with pytest.raises(ValueError, match="only the CPU kernel takes cu_seqlens"):
            verify.verify(case, "float32")


def test_one_graph_serves_every_size_and_dropout_follows_the_seed(backend):
    def attend(q):
        return pf.attention(q, q, q, causal=True, dropout=0.5)

    spec = paddle.static.InputSpec([None, None, 2, 8], "float32")
    compiled = paddle.jit.to_static(attend, input_spec=[spec], full_graph=True)
    for batch, length in ((1, 1), (2, 40), (3, 16)):
        q = randn(batch, length, 2, 8)
        paddle.seed(length)
        expected = attend(q)
        paddle.seed(length)
        assert_close(compiled(q), expected)


def test_bad_shapes_are_named_while_the_graph_is_built(backend):
    def normalise(x):
        return pf.rms_norm(x, paddle.ones([7]))

    spec = paddle.static.InputSpec([None, None, 8], "float32")
    compiled = paddle.jit.to_static(normalise, input_spec=[spec], full_graph=True)
    with pytest.raises(ValueError, match=r"weight has shape \[7\]; expected \[8\]"):
        compiled(randn(1, 2, 8))


@pytest.mark.parametrize(
    "operator",
    [
        lambda x, ids: pf.rope(x.reshape([2, 1, 1, 4]), None, x, x, ids)[0],
        lambda x, ids: pf.repetition_penalty(x, ids, 2.0),
        lambda x, ids: pf.linear_cross_entropy(x.unsqueeze(1), paddle.eye(4), ids, reduction="none"),
    ],
)
def test_an_index_out_of_range_makes_its_row_nan_in_the_fallbacks_graph(operator):
    untraced = paddle.jit.not_to_static(operator)

    def run(x, ids):
        return untraced(x, ids)

    with pf.use_backend("paddle"):
        y = paddle.jit.to_static(run, full_graph=True)(randn(2, 4), paddle.to_tensor([[1], [4]]))
    assert [paddle.isnan(y[0]).any().item(), paddle.isnan(y[1]).all().item()] == [False, True]


@pytest.mark.parametrize("kind", IN_PLACE)
@pytest.mark.parametrize("trainable", [False, True])
def test_the_result_of_an_in_place_operator_is_used_further(kind, trainable):
    def doubled(x):
        return IN_PLACE[kind][0](x * 1.0) * 2

    x = randn(2, 4, trainable=trainable)
    expected, found = IN_PLACE[kind][1](x) * 2, paddle.jit.to_static(doubled, full_graph=True)(x)
    assert_close(found, expected)
    if trainable:
        assert_close(*(paddle.grad(y.square().sum(), x)[0] for y in (found, expected)))
