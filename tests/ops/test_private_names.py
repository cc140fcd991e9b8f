"""`core/private_names.py` lists every private Paddle name in the package, and the installed Paddle has each.

.ci/run runs this folder on the oldest Paddle too.
"""

import ast
import functools
import re
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import paddle
import pytest
from paddle import nn
from paddle.base import core, framework
from paddle.nn.initializer.lazy_init import lazy_init_helper

import paddle_fusion as pf
from paddle_fusion.core.private_names import ATTRIBUTES, NAMES, ONLY_IN_NEWER_PADDLES, ONLY_IN_XPU_BUILDS

# The source does not say who owns an attribute, so any that it does not define is listed there or here.
NOT_PADDLES = {
    *("_asdict", "_fields", "_getframe", "_replace"),  # Python's
    "_private",  # Ray's
    *("_before_patch", "_lazy_logits", "_packed_by_patch"),  # our own marks
    *("_paddle_fusion_pattern", "_paddle_fusion_tables"),
    *("_col_", "_panels", "_proj", "_token"),  # pieces of text
    # PaddleX's and PaddleFormers'.
    *("_BasePaddleOCRVLPipeline", "_PaddleOCRVLPipeline", "_attn_implementation", "_batch_size"),
    *("_format_result_dict", "_global_mapping", "_local_mapping", "_prepare_decoder_attention_mask"),
    *("_prepare_4d_causal_attention_mask_with_cache_position", "_processors", "_supports_sdpa"),
    *("_switch_inputs_to_device", "_update_causal_mask"),
}
PRIVATE = re.compile(r"_[A-Za-z]\w*|__dlpack_c_\w+")


@functools.cache
def package():
    files = [x for x in Path(pf.__file__).parent.rglob("*.py") if x.name != "private_names.py"]
    return [list(ast.walk(ast.parse(x.read_text("utf-8")))) for x in files]


@functools.cache
def instances():
    class Saved(core.eager.PyLayer):
        pass

    saved, tensor = Saved(), paddle.ones([1])
    saved.container = (tensor,)
    return {
        "AmpAttrs": core._get_amp_attrs(),
        "Conv2D": nn.Conv2D(1, 1, 1),
        "Conv3D": nn.Conv3D(1, 1, 1),
        "DenseTensor": tensor.get_tensor(),
        "EagerParamBase": paddle.create_parameter([1], "float32"),
        "Embedding": nn.Embedding(2, 2, padding_idx=1),
        "Layer": nn.Layer(),
        "LayerNorm": nn.LayerNorm(2),
        "LazyInitHelper": lazy_init_helper(),
        "OpProtoHolder": framework.OpProtoHolder.instance(),
        "Place": tensor.place,
        "PyLayer": saved,
        "Silu": nn.Silu(),
        "Softmax": nn.Softmax(),
        "Tensor": tensor,
    }


def is_string(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def dotted_names(nodes):
    """Each name that one file reaches from `paddle`: by import, attribute, `getattr` or a string."""
    imported = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            imported |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
        elif isinstance(node, ast.Import):
            imported |= {x.asname or x.name: x.name for x in node.names}
            imported |= {(top := x.name.split(".")[0]): top for x in node.names if not x.asname}

    def spelt(node):
        match node:
            case ast.Name(name):
                return imported.get(name, "")
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]
            ):
                return f"{spelt(owner)}.{name}"
        return node.value if is_string(node) else ""

    return {x for x in (*imported.values(), *map(spelt, nodes)) if re.fullmatch(r"paddle(\.\w+)+", x)}


def module_named(path):
    """Some of Paddle's modules cannot be imported by the name that reaches them, and some only by that."""
    if path in sys.modules or path == "paddle":
        found = sys.modules[path]
    else:
        parent, _, name = path.rpartition(".")
        found = getattr(module_named(parent), name, None)
    return found if isinstance(found, ModuleType) else None


def split(dotted):
    """The module, and the first name in it that is no module. None if `dotted` names a module."""
    parts = dotted.split(".")
    for count in range(1, len(parts)):
        parent, name = ".".join(parts[:count]), parts[count]
        module = module_named(f"{parent}.{name}")
        is_hidden = getattr(module_named(parent), name, module) is not module  # by a value of the same name
        if module is None or (
            is_hidden and not (count + 1 < len(parts) and parts[count + 1] in vars(module))
        ):
            return parent, name
    return None


def is_public(module, name):
    if re.search(r"\.(_|base\b|pir\b|framework\b)", module):
        return False
    exported = list(getattr(module_named(module), "__all__", ()))
    if module == "paddle":
        exported += [*paddle.device.__all__, "tensor", "__file__", "__version__"]
    return name in exported


def names_in(files):
    return {pair for nodes in files for dotted in dotted_names(nodes) if (pair := split(dotted))}


def attributes_in(files):
    """Those that the files use, inherit, override or name in a string; and those that they define."""
    used, defined, in_subclasses = set(), set(), set()
    for node in (node for nodes in files for node in nodes):
        match node:
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                defined.add(name)
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name):
                defined.add(name)
            case ast.ClassDef(name, bases):
                defined.add(name)
                for x in ast.walk(node) if bases else ():
                    in_subclasses.add(getattr(x, "attr", None) or getattr(x, "name", None) or "")
            case ast.Attribute(ast.Name("self" | "cls")):
                pass
            case ast.Attribute(_, name) | ast.keyword(str(name)) | ast.Constant(str(name)):
                used.add(name)
    return used | in_subclasses, defined


def unlisted(files):
    names = names_in(files)
    found = {f"{x}.{name}" for x, name in names if not is_public(x, name) and name not in NAMES.get(x, ())}
    used, defined = attributes_in(files)
    paddles = {name for x in instances().values() for name in dir(x)}  # defining one of these overrides it
    known = {name for _, name in names}.union(NOT_PADDLES, defined - paddles, *ATTRIBUTES.values())
    return found | {x for x in used - known if PRIVATE.fullmatch(x) and module_named(f"paddle.{x}") is None}


def test_every_private_name_in_the_source_is_listed():
    assert unlisted(package()) == set()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import paddle; paddle._C_ops.relu(x)", "paddle._C_ops.relu"),
        ("from paddle.base import core as c; c.globals()", "paddle.base.core.globals"),
        ("from paddle.base.framework import Variable", "paddle.base.framework.Variable"),
        ("import paddle.utils as u; getattr(u, 'is_sequence')", "paddle.utils.is_sequence"),
        ("resolve_name('paddle.base.core.Scope')", "paddle.base.core.Scope"),
        ("x._clear_data()", "_clear_data"),
        ("vars(layer)['_full_name']", "_full_name"),
        ("class Mine(Layer):\n def _to_impl(self): ...", "_to_impl"),
    ],
)
def test_the_scan_finds_each_way_to_reach_a_name(source, expected):
    assert unlisted([list(ast.walk(ast.parse(source)))]) == {expected}


def test_every_listed_name_is_used():
    assert {(module, name) for module in NAMES for name in NAMES[module]} - names_in(package()) == set()
    assert NOT_PADDLES.union(*ATTRIBUTES.values()) - attributes_in(package())[0] == set()


@pytest.mark.parametrize("owner", [*NAMES, *ATTRIBUTES])
def test_paddle_has_each_name_with_its_type(owner):
    found = instances()[owner] if owner in ATTRIBUTES else module_named(owner) or import_module(owner)
    excused = set() if paddle.is_compiled_with_xpu() else set(ONLY_IN_XPU_BUILDS)
    if (int(paddle.version.major), int(paddle.version.minor)) < (3, 3):
        excused |= ONLY_IN_NEWER_PADDLES
    for name, kind in (NAMES | ATTRIBUTES)[owner].items():
        if hasattr(found, name) or name not in excused:
            assert isinstance(getattr(found, name), kind), name


def test_what_the_private_functions_return():
    assert core._get_amp_attrs()._amp_level == core.AmpLevel.O0
    with paddle.no_grad():
        assert core._has_grad() is False
    assert core._has_grad() is True
    assert "(CPU, Undefined(AnyLayout), float32)" in core._get_registered_phi_kernels("function")["matmul"]
    assert "lookup_table_v2" in core.get_all_op_names()
    assert core._get_phi_kernel_name("lookup_table_v2") == "embedding"
    assert paddle.pir.core.vartype_to_datatype[core.VarDesc.VarType.BF16] == paddle.bfloat16
    assert paddle.framework._get_paddle_place(None) is None
    assert isinstance(paddle.framework._get_paddle_place("cpu"), paddle.CPUPlace)
    place = core.Place()
    place.set_place(framework._current_expected_place_())
    assert place._equals(paddle.ones([1]).place) is True


def test_the_xpus_functions_are_declared_as_we_read_them():
    """Other builds lack them, but have the same headers and Python source."""
    root = Path(paddle.__file__).parent
    header = (root / "include/paddle/phi/core/platform/device/xpu/xpu_op_list.h").read_text()
    assert "using vartype = paddle::framework::proto::VarType;" in header
    arguments = r"\(\s*const std::string& op_name, phi::backends::xpu::XPUVersion version\)"
    assert re.search(rf"std::vector<vartype::Type> get_xpu_op_support_type{arguments}", header)
    assert "range(core.get_xpu_device_count())" in (root / "base/framework.py").read_text("utf-8")
    assert "core.get_xpu_device_version(" in (root / "amp/auto_cast.py").read_text("utf-8")
