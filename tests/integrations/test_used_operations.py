"""A monkey-patch of a function that only our fused code calls does not change a patched model's answer."""

import ast
import inspect
from pathlib import Path

import paddle
import pytest
from paddle import Tensor, _C_ops, nn

import paddle_fusion as pf
from paddle_fusion.core.call_graph import TENSOR_MODULE
from paddle_fusion.core.used_operations import FUNCTIONS, METHODS, ON_ACCELERATORS
from tests.integrations import tiny
from tests.integrations.handwritten.layers import Mlp, rows
from tests.integrations.test_paddle_internals import distorted, either_order, wrap
from tests.integrations.tiny import assert_close, build, patched

PACKAGE = Path(pf.__file__).parent
FOLDERS = ("core", "ops", "backends", "rotary", "nn", "engine", "integrations")
OWNERS = {
    "paddle": paddle,
    "paddle.linalg": paddle.linalg,
    "Tensor": Tensor,
    "F": nn.functional,
    "nn.functional": nn.functional,
    "paddle.nn.functional": nn.functional,
    "_C_ops": _C_ops,
    "paddle._C_ops": _C_ops,
    "incubate": paddle.incubate.nn.functional,
}
# Our code calls these on other objects than tensors.
NAMESAKES = "_apply apply backward create_parameter indices norm prod repeat shape stack take values"
NOT_COUNTED = {
    (nn.functional, "embedding"),  # we call the one that we found on import
    (Tensor, "set_value"),  # only in loading a checkpoint
    *((Tensor, x) for x in NAMESAKES.split()),
}


def operations_in(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Attribute) and (owner := OWNERS.get(ast.unparse(node.value))):
            is_operation = owner is not paddle or node.attr in {*dir(TENSOR_MODULE), *dir(_C_ops)}
            if is_operation and inspect.isroutine(getattr(owner, node.attr, None)):
                yield owner, node.attr
        elif isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
            is_on_a_module = ast.unparse(method.value) in (*OWNERS, "np", "math")
            if not is_on_a_module and hasattr(Tensor, method.attr):
                yield Tensor, method.attr


def test_the_lists_name_the_operations_in_our_source():
    paths = [x for folder in FOLDERS for x in (PACKAGE / folder).rglob("*.py") if "verify" not in x.parts]
    used = {x for path in paths for x in operations_in(path) if not x[1].endswith("__")} - NOT_COUNTED
    lists = (Tensor, METHODS), *FUNCTIONS.items(), *ON_ACCELERATORS.items()
    assert used == {(owner, x) for owner, names in lists for x in names.split()}


def test_the_report_names_the_replaced_operation(monkeypatch):
    split = Tensor.split
    monkeypatch.setattr(Tensor, "split", lambda x, size, dim=0: split(x, x.shape[dim] // size, dim))
    report = pf.patch(Mlp(nn.ReLU()), verbose=False)
    assert not report and "Paddle's split has been replaced" in report.left[""]


@either_order
@pytest.mark.parametrize("whole", [True, False], ids=["an MLP", "its Linears"])
def test_plain_code(whole, first, monkeypatch):
    layer, x = Mlp(nn.ReLU()), rows()
    if not whole:
        layer.fc1.register_forward_pre_hook(lambda *_: None)
    expected = layer(x).numpy()
    if not first:
        patched(layer)(x)
    wrap(paddle, "matmul", distorted)(monkeypatch)
    with pf.use_backend("paddle"):
        assert_close((patched(layer) if first else layer)(x).numpy(), expected)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("family", "change"),
    [
        (tiny.formers_qwen3_next, wrap(nn.functional, "sigmoid", distorted)),
        (tiny.ocr_vl, wrap(Tensor, "t", distorted)),
        (tiny.ocr_vl, wrap(Tensor, "flatten", distorted)),
    ],
)
def test_known_code(family, change, monkeypatch):
    stock, model, inputs = build(family), patched(build(family)), tiny.prompts(family)
    tiny.logits(model, inputs)
    change(monkeypatch)
    assert_close(tiny.logits(model, inputs), tiny.logits(stock, inputs))
