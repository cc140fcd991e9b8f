"""The simulator's stand-ins have the parameters and outputs that the installed Paddle's headers declare."""

import inspect
import re
from pathlib import Path

import paddle
import pytest

from tools.simulated_device import stand_ins
from tools.simulated_device.devices import DEVICES

PYTHON_TYPES = {"optional<Tensor>": "Tensor | None", "Scalar": "int", "double": "float", "string": "str"}


@pytest.mark.parametrize("op", sorted({op for device in DEVICES.values() for op in device.kernels}))
def test_a_stand_in_has_its_ops_signature(op):
    folder = Path(paddle.__file__).parent / "include/paddle/phi/api/include"
    headers = "".join((folder / name).read_text() for name in ("api.h", "fused_api.h"))
    ((outputs, parameters),) = re.findall(
        rf"PADDLE_API (.*) {stand_ins._NAMES.get(op, op)}\((.*)\);", headers
    )
    # Python cannot pass the last one, `predefined_out`.
    parameters = re.sub(r", paddle::optional<[^&]*> predefined_out.*|const |&|\w+::", "", parameters)
    declared = [x.split()[:2] for x in parameters.split(", ")]

    signature = inspect.signature(getattr(stand_ins.StandIns(DEVICES["gpu"]), op))
    assert [(x.name, x.annotation) for x in signature.parameters.values()] == [
        (name, PYTHON_TYPES.get(kind, kind)) for kind, name in declared
    ]
    assert signature.return_annotation.count("Tensor") == outputs.count("Tensor")
