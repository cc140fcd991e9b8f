"""Hand-written MLPs that match a fused one on every probe, and still must keep their own forward."""

import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations.handwritten.layers import WIDTH, Mlp, rows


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
        (HasATrainingProperty, "`training` of its own"),
    ],
)
def test_it_is_left_and_still_runs(cls, reason):
    layer = cls()
    assert reason in pf.patch(layer, verbose=False).left[""]
    assert layer(rows()).shape == rows().shape
