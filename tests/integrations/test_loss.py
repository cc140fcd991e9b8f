"""A patched PaddleFormers model trains without its logits, and gives them to whoever reads them."""

import copy
import inspect
import pickle
import sys
from functools import partial, wraps
from importlib import import_module

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_fusion as pf
from tests.distributed.test_ranks import launch
from tests.integrations import data_parallel, tiny
from tests.integrations.pairs import each_pair
from tests.integrations.test_training import assert_same_gradients
from tests.integrations.tiny import assert_close, build, patched, prompts

pytestmark = pytest.mark.integration

FUSED = ("linear_cross_entropy", "cpu")
FAMILIES = [*tiny.FORMERS, *tiny.NEWER, tiny.formers_phi3, tiny.formers_qwen3_next]


def batch(family=tiny.formers_llama):
    inputs = prompts(family, (((8, 8),),) * 2)
    inputs["labels"] = paddle.where(inputs["input_ids"] > 40, inputs["input_ids"].roll(1, 1), -100)
    return inputs


def pair(family=tiny.formers_llama, **options):
    models = build(family, **options), patched(build(family, **options))
    for model in models:
        model.train()
    return models


def assert_trains_alike(models, loss_of, is_fused=True):
    results = []
    for model in models:
        with pf.record_backends() as served:
            loss = loss_of(model)
        loss.backward()
        results.append(
            (loss.item(), {k: x.grad.numpy() for k, x in model.named_parameters() if x.grad is not None})
        )
    assert (FUSED in served) == is_fused
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-5)
    assert_same_gradients(results[1][1], results[0][1])


@each_pair(FAMILIES, "options", [{"return_dict": True}, {}])
def test_every_family(family, options):
    def loss_of(model):
        result = model(**batch(family), **options)
        return result[0] + result[1].square().mean()

    assert_trains_alike(pair(family), loss_of, is_fused=family is not tiny.formers_gemma3)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"tie_word_embeddings": True}, True),
        ({"loss_subbatch_sequence_length": 5}, True),
        ({"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}, True),
        ({"lm_head_bias": True}, False),
        ({"use_fused_head_and_loss_fn": True}, False),
    ],
)
def test_the_librarys_settings(options, is_fused):
    assert_trains_alike(pair(**options), lambda model: model(**batch())[0], is_fused)


def test_a_loss_mask_and_filtered_labels():
    mask = paddle.linspace(0, 1, 50).reshape([2, 25])
    assert_trains_alike(pair(tiny.formers_phi3), lambda model: model(**batch(), loss_mask=mask)[0])
    row = {name: x[:1] for name, x in batch().items()}
    assert_trains_alike(pair(use_filtered_label_loss=True), lambda model: model(**row)[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.criterion.loss_func, "weight", paddle.linspace(1, 2, 128)),
        lambda model: setattr(model.criterion, "loss_foward_fn", lambda _, logits, *rest: (logits.mean(), 0)),
        lambda model: model.lm_head.register_forward_post_hook(lambda _, inputs, logits: logits * 2),
        lambda model: model.criterion.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2, inputs[1])),
    ],
)
def test_a_change_after_patching_counts(change):
    models = pair()
    for model in models:
        change(model)
    assert_trains_alike(models, lambda model: model(**batch())[0], is_fused=False)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[:2],
        list,
        lambda x: x.copy(),
        lambda x: [0, x.pop(1)],
        lambda x: [*reversed(x)][::-1],
        copy.copy,
    ],
)
def test_logits_in_a_list(read):
    stock, ours = (model(**batch(tiny.formers_ocr_vl)) for model in pair(tiny.formers_ocr_vl))
    assert isinstance(ours, list)
    assert_close(read(ours)[1].numpy(), stock[1].numpy())


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("name", ["forward", "__call__"])
def test_a_replaced_cross_entropy_layer_counts(monkeypatch, before, name):
    models, own = not before and pair(), getattr(paddle.nn.CrossEntropyLoss, name)
    monkeypatch.setattr(paddle.nn.CrossEntropyLoss, name, wraps(own)(lambda *args: 2 * own(*args)))
    assert_trains_alike(models or pair(), lambda model: model(**batch())[0], is_fused=False)


def test_a_replaced_embedding_function_does_not_reach_the_loss(monkeypatch):
    models, own = pair(), paddle.nn.functional.embedding
    monkeypatch.setattr(paddle.nn.functional, "embedding", lambda *args, **kwargs: 2 * own(*args, **kwargs))
    assert_trains_alike(models, lambda model: model(**batch())[0])


def test_a_hook_that_is_added_during_the_call_counts():
    models = pair()
    for model in models:
        add = partial(model.lm_head.register_forward_post_hook, lambda _, inputs, logits: logits * 2)
        model.model.register_forward_pre_hook(lambda *_, add=add: add() and None)
    assert_trains_alike(models, lambda model: model(**batch())[0], is_fused=False)


def test_recompute_around_the_whole_model():
    def loss_of(model):
        inputs = batch()
        embedded = model.model.embed_tokens(inputs["input_ids"])
        return recompute(lambda x: model(None, inputs_embeds=x, labels=inputs["labels"]), embedded)[0]

    assert_trains_alike(pair(), loss_of, is_fused=False)


@pytest.mark.parametrize("tied", [False, True])
def test_a_label_far_below_the_best_logit_has_paddles_clipped_loss(tied):
    models = pair(tie_word_embeddings=tied)
    for model in models:
        model.model.norm.weight.set_value(model.model.norm.weight * 20)
    assert_trains_alike(models, lambda model: model(**batch())[0])


@pytest.mark.parametrize("depth", [1, 6, 12, 24])
def test_logits_that_are_first_read_during_backward(depth):
    def loss_of(model):
        result, other = model(**batch()), model.model.norm.weight * 1
        other.register_hook(lambda _: result[1].shape and None)
        for _ in range(depth):
            other = other * 1
        return result[0] + other.mean()

    assert_trains_alike(pair(), loss_of)


OF_BOTH = [
    lambda x: x[1],
    lambda x: x[:2][1],
    lambda x: paddle.utils.flatten(x)[1],
    lambda x: copy.copy(x)[1],
]
OF_A_TUPLE = [lambda x: [*x][1], lambda x: (x + ())[1], lambda x: ((0,) + x)[2], lambda x: [*reversed(x)][-2]]  # noqa: RUF005
OF_AN_OUTPUT = [
    lambda x: x.logits,
    lambda x: x["logits"],
    lambda x: dict(x)["logits"],
    lambda x: x.to_tuple()[1],
]
OF_AN_OUTPUT += [
    lambda x: type(x)(**x).logits,
    lambda x: x.get("logits"),
    lambda x: [*x.values()][1],
    lambda x: vars(x)["logits"],
]


@pytest.mark.parametrize(("return_dict", "readers"), [(False, OF_A_TUPLE), (True, OF_AN_OUTPUT)])
def test_logits_that_are_read_after_a_step_are_those_of_the_forward_pass(return_dict, readers):
    stock, model = pair()
    expected = stock(**batch(), return_dict=return_dict)
    readers = [*readers, *OF_BOTH[:2]] if return_dict else [*readers, *OF_BOTH]
    results = [model(**batch(), return_dict=return_dict) for _ in readers]
    results[0][0].backward()
    paddle.optimizer.SGD(1.0, parameters=model.parameters()).step()
    for read, result in zip(readers, results, strict=True):
        assert isinstance(result, type(expected))
        assert_close(read(result).numpy(), expected[1].numpy())


@pytest.mark.parametrize("family", [tiny.formers_llama, tiny.formers_glm_ocr])
def test_the_losss_gradient_passes_through_logits_that_are_read(family):
    seen = []

    def loss_of(model):
        result = model(**batch(family), return_dict=True)
        loss = result.loss / 2
        seen.append(paddle.grad(loss + result.logits.square().mean(), [result.logits], retain_graph=True)[0])
        result = model(**batch(family), return_dict=True)
        loss = result.loss / 2
        result.logits.register_hook(lambda gradient: gradient.clip(-1e-4, 1e-4))
        return loss

    assert_trains_alike(pair(family), loss_of)
    assert_close(seen[1].numpy(), seen[0].numpy())


@pytest.mark.parametrize("frozen", ["lm_head", "model"])
@pytest.mark.parametrize("is_read", [False, True])
def test_a_frozen_part(frozen, is_read):
    def loss_of(model):
        for parameter in getattr(model, frozen).parameters():
            parameter.stop_gradient = True
        result = model(**batch())
        return result[0] + (result[1].mean() if is_read else 0)

    assert_trains_alike(pair(tie_word_embeddings=False), loss_of)


@pytest.mark.parametrize("return_dict", [False, True])
@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
def test_dpo(loss_type, return_dict):
    inputs = batch()
    labels = inputs.pop("labels"), paddle.to_tensor([[0, 2, 9, 20], [1, 5, 11, 25]])

    def loss_of(model):
        """As the library's DPOTrainer computes it."""
        with paddle.no_grad():
            reference = model(**inputs | {"input_ids": inputs["input_ids"].flip(1)}, return_dict=return_dict)
        reference = model.criterion(reference, (*labels, None, None))
        return model.criterion(model(**inputs, return_dict=return_dict), (*labels, *reference))[-1]

    stock, model = (tiny.for_dpo(build(tiny.formers_llama), loss_type=loss_type) for _ in range(2))
    assert_trains_alike((stock, patched(model)), loss_of)


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_lora_borrows_the_models_forward(is_patched_first):
    peft, models = import_module("paddleformers.peft"), []
    for model in pair() if is_patched_first else (build(tiny.formers_llama) for _ in range(2)):
        paddle.seed(0)
        models.append(peft.LoRAModel(model, peft.LoRAConfig(target_modules=[".*o_proj"], r=2)))
        models[-1].train()
    signature = inspect.signature(models[0].forward)
    assert inspect.signature(patched(models[1]).forward) == signature
    assert_trains_alike(models, lambda model: model(**batch())[0])
    pf.unpatch(models[1])
    assert_trains_alike(models, lambda model: model(**batch())[0], is_fused=False)


def test_a_copy_trains_its_own_weights():
    stock, model = pair()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        stock.clear_gradients()
        assert_trains_alike((stock, other), lambda model: model(**batch())[0])
    assert model.lm_head.weight.grad is None


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_a_step_does_not_hold_the_logits(run_python):
    code = """
from tests.integrations.test_loss import paddle, patched, tiny
from tools.benchmarks.memory import peak_rise_mib
model, ids = patched(tiny.formers_llama(vocab_size=100_000)), paddle.randint(0, 100_000, [1, 1500])
print(peak_rise_mib(lambda: model(ids, labels=ids, return_dict=True)["loss"].backward()))
"""
    assert float(run_python("-c", code).stdout.split()[-1]) < 286  # half of the logits


def test_two_data_parallel_ranks_train_as_stock_does(tmp_path):
    # Once PaddleFormers is imported, Paddle's libuv store can abort rank 0 as it exits (docs/patching.md).
    first, second = launch(data_parallel, 2, tmp_path, FLAGS_tcp_store_using_libuv="0")
    assert first["patched"]["weights"] == second["patched"]["weights"]
    assert first["patched"]["losses"] != second["patched"]["losses"]
    for rank in (first, second):
        assert rank["patched"]["fused"] and not rank["stock"]["fused"]
        for name in ("losses", "weights"):
            np.testing.assert_allclose(rank["patched"][name], rank["stock"][name], atol=2e-5)
