"""What the case list does not show of the convolution, the gated delta rule and the gated norm."""

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.testing.operators.linear_attention import convolution, rule
from paddle_fusion.testing.verify import inputs_of, verify
from tests.ops.helpers import BY_NAME, assert_close

WITH_A_STATE = [rule("", 2, 71, 1, 2, 16, 16), convolution("", 2, 71, 20, 4)]


@pytest.mark.parametrize("case", WITH_A_STATE, ids=lambda case: case.operator)
def test_a_sequence_may_be_read_in_pieces(backend, case):
    operator, inputs = getattr(pf, case.operator), inputs_of(case, "float32")
    whole, last = operator(**inputs)
    state, outputs = inputs.pop("state"), []
    for span in (slice(0, 1), slice(1, 3), slice(3, 70), slice(70, 71)):
        piece = {name: x if name == "weight" else x[:, span] for name, x in inputs.items()}
        out, state = operator(**piece, state=state)
        outputs.append(out)
    assert_close(paddle.concat(outputs, 1), whole)
    assert_close(state, last)


def test_a_nan_stays_in_its_own_packed_sequence(backend):
    inputs = inputs_of(BY_NAME["gated_delta_rule-packed"], "float32")
    inputs["k"][0, 2] = np.nan
    out, state = pf.gated_delta_rule(**inputs)
    assert set(np.nonzero(np.isnan(out.numpy()))[1]) in ({2}, {1, 2})
    assert set(np.nonzero(np.isnan(state.numpy()))[0]) == {2}


def test_a_convolution_of_width_1_has_an_empty_state(cpu_only):
    offsets = BY_NAME["causal_conv1d-packed"].tensors["cu_seqlens"]
    assert verify(convolution("", 1, 80, 5, 1, state=None, cu_seqlens=offsets), "float32").faults == ()


@pytest.mark.parametrize("seed", range(12))
def test_random_sizes(backend, seed):
    batch, tokens, key_heads, group, *dims = (
        np.random.default_rng(seed).integers(1, [3, 100, 3, 3, 40, 40]).tolist()
    )
    for case in (
        rule(str(seed), batch, tokens, key_heads, key_heads * group, *dims, normalize_qk=bool(seed % 2)),
        convolution(str(seed), batch, tokens, dims[0], group + key_heads),
    ):
        assert verify(case, "float32", gradients=True).faults == ()


def test_a_tied_embedding_serves_as_the_losss_weight(backend):
    hidden, table = (paddle.randn(shape) for shape in ([1100, 8], [4100, 8]))
    hidden.stop_gradient = table.stop_gradient = False
    labels = paddle.randint(0, 4100, [1100])
    expected = paddle.nn.functional.cross_entropy(hidden @ table.T, labels)
    found = pf.linear_cross_entropy(hidden, table.T, labels)
    for ours, right in zip(*([x, *paddle.grad(x, [hidden, table])] for x in (found, expected)), strict=True):
        assert_close(ours, right)


@pytest.mark.integration
def test_they_match_transformers_qwen3_5():
    torch = pytest.importorskip("torch")
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")

    def their_rule(q, k, v, g, beta, state):
        q, k = (x.repeat_interleave(2, 2) for x in (q, k))
        function = (
            qwen.torch_chunk_gated_delta_rule if v.shape[1] > 1 else qwen.torch_recurrent_gated_delta_rule
        )
        return function(q, k, v, g, beta, initial_state=state, use_qk_l2norm_in_kernel=True)[0]

    def their_convolution(x, weight):
        convolved = torch.nn.functional.conv1d(x.mT, weight[:, None], padding=3, groups=len(weight))
        return torch.nn.functional.silu(convolved[..., : x.shape[1]]).mT

    def their_norm(x, gate, weight):
        return torch.func.functional_call(qwen.Qwen3_5RMSNormGated(128), {"weight": weight}, (x, gate))

    for case, theirs in (
        (rule("", 1, 150, 2, 4, 128, 128, normalize_qk=True), their_rule),
        (BY_NAME["gated_delta_rule-model-one-token"], their_rule),
        (convolution("", 2, 9, 20, 4, state=None), their_convolution),
        (BY_NAME["gated_rms_norm-model"], their_norm),
    ):
        ours = inputs_of(case, "float32")
        given = {name: torch.tensor(x.numpy(), requires_grad=True) for name, x in ours.items()}
        for x in ours.values():
            x.stop_gradient = False
        found, expected = getattr(pf, case.operator)(**ours, **case.options), theirs(**given)
        found = found[0] if isinstance(found, tuple) else found
        found.square().sum().backward()
        expected.square().sum().backward()
        for x, right in (
            (found, expected.detach()),
            *((ours[name].grad, x.grad) for name, x in given.items()),
        ):
            np.testing.assert_allclose(x.numpy(), right, atol=1e-4 * right.abs().max().item())
