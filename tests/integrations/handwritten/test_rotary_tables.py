"""Rotary tables that reach hand-written attention as arguments."""

from collections import namedtuple
from types import SimpleNamespace

import paddle
import pytest

import paddle_fusion as pf
from tests.integrations.handwritten.layers import (
    HEAD_DIM,
    Attention,
    Mlp,
    Rotary,
    Turning,
    assert_same_call,
    normal,
    positions,
    rows,
    same_when_patched,
    turned,
)


@same_when_patched
def test_the_tables_are_two_arguments():
    class Apart(Attention):
        def forward(self, x, cos, sin):
            q, k, v = self.heads(x)
            return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)

    return Apart(), lambda model: model(rows(), *Rotary()(None, positions()))


@same_when_patched
def test_the_tables_are_a_named_tuple():
    class ByName(Turning):
        def forward(self, x, position_embeddings):
            if hasattr(position_embeddings, "cos"):
                position_embeddings = position_embeddings.cos, position_embeddings.sin
            return super().forward(x, position_embeddings)

    tables = namedtuple("Tables", "sin cos")(*Rotary()(None, positions())[::-1])
    return ByName(), lambda model: model(rows(), tables)[0]


@same_when_patched
def test_the_tables_have_a_larger_batch_than_the_input():
    return Turning(), lambda model: model(rows()[:1], Rotary()(None, positions()))[1][0]


@same_when_patched
def test_the_sines_broadcast_and_the_cosines_do_not():
    cos, sin = Rotary()(None, positions())
    return Turning(), lambda model: model(rows(), (cos, sin[:1]))[0]


@same_when_patched
def test_the_config_gets_other_sections_than_the_layer_has_copied():
    class Sectioned(Attention):
        def __init__(self):
            super().__init__()
            self.config = SimpleNamespace(rope_scaling={"mrope_section": [1, 1, 2]})
            self.sections = [1, 1, 2] * 2

        def forward(self, x, position_embeddings):
            q, k, v = self.heads(x)
            runs = [table.split(self.sections, -1) for table in position_embeddings]
            cos, sin = (paddle.concat([run[i % 3] for i, run in enumerate(x)], -1) for x in runs)
            return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)

    def run(model):
        model.config.rope_scaling["mrope_section"] = [2, 1, 1]
        with pf.record_backends() as served:
            y = model(rows(), [normal(3, 2, 5, HEAD_DIM, seed=seed) for seed in (1, 2)])
        assert any(name == "attention" for name, _ in served) == ("forward" in vars(model))
        return y

    return Sectioned(), run


@same_when_patched
def test_the_callers_tables_are_reshaped_in_place():
    class Reshaping(Attention):
        def forward(self, x, position_embeddings):
            q, k, v = self.heads(x)
            cos, sin = (y.reshape_([-1, x.shape[1], HEAD_DIM]) for y in position_embeddings)
            return self.attend(turned(q, cos, sin), turned(k, cos, sin), v)

    def run(model):
        tables = [normal(5, HEAD_DIM, seed=seed) for seed in (1, 2)]
        model(rows(), tables)
        return paddle.to_tensor([float(tables[0].ndim)])

    return Reshaping(), run


class TurningMlp(Mlp):
    def forward(self, x, cos=None, sin=None):
        return super().forward(x if cos is None else x * cos[..., :1])


class Overridable(Attention):
    def forward(self, x, position_ids=None, cos=None, sin=None):
        q, k, v = self.heads(x)
        tables = self.rotary_emb(x, position_ids) if cos is None else (cos, sin)
        return self.attend(turned(q, *tables), turned(k, *tables), v)


@pytest.mark.parametrize(
    ("build", "others"), [(TurningMlp, ()), (lambda: Overridable(Rotary()), (positions(),))]
)
def test_a_cos_and_a_sin_that_the_form_does_not_take(build, others):
    assert_same_call(build(), rows(), *others, *Rotary()(None, positions() * 3))


def test_a_factor_near_one_on_the_angles():
    class Interpolating(Attention):
        def forward(self, x, rotary_pos_emb):
            angles = (rotary_pos_emb * (1 - 2**-17)).tile([1, 2])[None]
            q, k, v = self.heads(x)
            return self.attend(*(turned(y, angles.cos(), angles.sin()) for y in (q, k)), v)

    assert_same_call(Interpolating(), rows(), normal(5, HEAD_DIM // 2) * 1e5)
