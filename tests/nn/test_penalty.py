import paddle
import pytest

from paddle_fusion.nn import RepetitionPenalty


def test_penalises_without_touching_its_input():
    logits = paddle.to_tensor([[2.0, -2, 1, 4]])
    assert RepetitionPenalty(2)(paddle.to_tensor([[0, 1, 1, -1]]), logits).tolist() == [[1, -4, 1, 4]]
    assert logits.tolist() == [[2, -2, 1, 4]]


@pytest.mark.parametrize("penalty", [0, -1.5, float("nan")])
def test_refuses_a_penalty_that_is_not_positive(penalty):
    with pytest.raises(ValueError, match="expected a finite number above 0"):
        RepetitionPenalty(penalty)


@pytest.mark.integration
@pytest.mark.parametrize("family", ["qwen2", "formers_llama", "ocr_vl"])
def test_steers_the_libraries_generate(family):
    import tests.integrations.conftest  # noqa: F401 (keeps PaddleX offline)
    from tests.integrations import tiny

    family = getattr(tiny, family)
    model, inputs = tiny.build(family), tiny.prompts(family)

    def generate():
        return tiny.generate(model, inputs, max_new_tokens=8)

    plain, _ = generate()
    with RepetitionPenalty(0.05).applied_to(model):  # below 1 rewards repeats, which random weights avoid
        ids, steps = generate()
    history = inputs["input_ids"][0].tolist()
    for token, logits in zip(ids[0], steps[:, 0], strict=True):
        seen = logits[history]
        logits[history] = seen * 0.05 ** (1 - 2 * (seen >= 0))
        assert token == logits.argmax()
        history.append(token)
    assert ids.tolist() != plain.tolist() == generate()[0].tolist()
