"""Hand-written MLPs that match a fused one on every probe, and still must keep their own forward."""

from enum import Enum
from types import FunctionType

import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations.handwritten.layers import WIDTH, Mlp, Turning, rows


class Unbiased(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(WIDTH, 48, None, False), nn.Linear(48, WIDTH, None, False)


class ScaledHidden(Unbiased):
    """The factors keep float16 from overflowing."""

    def forward(self, x):
        return self.fc2(F.silu(self.fc1(x)) / 32) * 32


class ScaledInput(Unbiased):
    def forward(self, x):
        return self.fc2(F.silu(self.fc1(x / 32) * 32))


class ClassProperty:
    def __get__(self, _, cls):
        return False


class Runtime:
    trains_first = ClassProperty()


class ReadsAClassProperty(Mlp):
    def forward(self, x):
        hidden = F.silu(self.fc1(x))
        return self.fc2(hidden if Runtime.trains_first else hidden.detach())


class Schedule(float):
    def __bool__(self):
        return False


GAIN = Schedule(2)


class ReadsAGlobalNumber(Mlp):
    def forward(self, x):
        return x if GAIN else super().forward(x)


class HasADefaultNumber(Mlp):
    def forward(self, x):
        return self.run(x)

    def run(self, x, gain=GAIN):
        return x if gain else super().forward(x)


class EmptiesASet(Mlp):
    def __init__(self):
        super().__init__()
        self.todo, self.done = {1, 2}, {1}

    def forward(self, x):
        todo = self.todo
        todo -= self.done
        return super().forward(x)


class OverridesASublayer(Mlp):
    def __init__(self):
        super().__init__(nn.Silu())

    def act(self, x):
        return F.silu(x).clip(max=100.0)


class StoresAGlobal(Mlp):
    debug = False

    def forward(self, x):
        if self.debug:
            global hidden
        hidden = self.fc1(x)
        return self.fc2(F.silu(hidden))


class Clipping(Mlp):
    def clipped_if(self, condition, x):
        hidden = F.silu(self.fc1(x))
        return self.fc2(hidden.clip(-200, 200) if condition else hidden)


class AsksForASize(Clipping):
    def forward(self, x):
        return self.clipped_if(hasattr(x.shape, "numel"), x)


class AsksForASizesClass(Clipping):
    size = type(rows().shape)

    def forward(self, x):
        return self.clipped_if(isinstance(x.shape, self.size), x)


class AsksForAFunction(Clipping):
    def forward(self, x):
        return self.clipped_if(isinstance(lambda: x, FunctionType), x)


class Switch(Enum):
    CLIP = 1

    def __bool__(self):
        return False


class Switches(tuple):
    def __getitem__(self, index):
        return False


class ReadsAnEnum(Clipping):
    switch = Switch.CLIP

    def forward(self, x):
        return self.clipped_if(self.switch, x)


class ReadsATuple(Clipping):
    switches = Switches([False])

    def forward(self, x):
        return self.clipped_if(self.switches[0], x)


class HasATrainingProperty(Mlp):
    training = property(lambda self: self.mode, lambda self, mode: setattr(self, "mode", mode))


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (ScaledHidden, "scales its result"),
        (ScaledInput, "scales the input of fc1"),
        (ReadsAClassProperty, "Runtime.trains_first"),
        (ReadsAGlobalNumber, "Schedule"),
        (HasADefaultNumber, "Schedule"),
        (EmptiesASet, "changes a set"),
        (OverridesASublayer, "clip"),
        (StoresAGlobal, "`global`"),
        (AsksForASize, "numel"),
        (AsksForASizesClass, "class of an argument"),
        (AsksForAFunction, "class of an argument"),
        (ReadsAnEnum, "__bool__ of its own"),
        (ReadsATuple, "__getitem__ of its own"),
        (HasATrainingProperty, "`training` of its own"),
    ],
)
def test_it_is_left_and_still_runs(cls, reason):
    layer = cls()
    assert reason in pf.patch(layer, verbose=False).left[""]
    assert layer(rows()).shape == rows().shape


def test_a_pair_that_may_be_the_callers_list():
    class Extending(Turning):
        def forward(self, x, position_embeddings):
            result = super().forward(x, position_embeddings)
            position_embeddings += (None,)
            return result

    assert "in place" in pf.patch(Extending(), verbose=False).left[""]
