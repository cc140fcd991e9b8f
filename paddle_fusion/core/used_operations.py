"""The Paddle operations that our own code calls, to notice a monkey-patch of one.

A layer's original `forward` may not call it, so the fused layer would give another answer. Shims for code
ported from PyTorch do this: their `Tensor.split` takes a size where Paddle's takes a count.
tests/integrations/test_used_operations.py checks these lists against the package's source.
"""

from __future__ import annotations

from itertools import product

import paddle
from paddle.incubate.nn import functional as incubate
from paddle.nn import Layer

from paddle_fusion.core.call_graph import CallGraph, tensor_classes
from paddle_fusion.core.portable import embedding
from paddle_fusion.core.stock_layers import Linear
from paddle_fusion.core.tensors import untraced
from paddle_fusion.native.framework import ONLY_CPU_EXISTS

FUNCTIONS: dict[object, str] = {
    paddle: """
        add arange argsort assign bitwise_xor broadcast_shape cast chunk concat einsum empty erf exp eye full
        full_like gather gather_nd index_put_ index_sample index_select isnan log logical_not logical_or
        matmul minimum ones ones_like pow put_along_axis rand randint repeat_interleave round rsqrt scatter_
        searchsorted shape sort split square stack take_along_axis tanh to_tensor tril unbind where zeros
        zeros_like
    """,
    paddle.linalg: "triangular_solve",
    paddle.nn.functional: "cross_entropy dropout one_hot sigmoid softplus",
    paddle._C_ops: "_run_custom_op add cast empty multiply transpose",
}
ON_ACCELERATORS: dict[object, str] = {
    paddle._C_ops: "flash_attn swiglu",
    incubate: "fused_dot_product_attention fused_rms_norm fused_rotary_position_embedding",
}
METHODS = """
    _copy_to _is_initialized _is_shared_buffer_with _register_grad_hook _share_underline_tensor_to abs add
    add_ all any argsort astype cast clip clone contiguous cos cumsum data_ptr detach exp expand flatten
    get_tensor index_add_ index_select is_contiguous is_dense is_dist is_floating_point isnan item masked_fill
    matmul max mean min multiply_ nonzero numpy put_along_axis_ ravel repeat_interleave reshape sin split
    squeeze sum swapaxes t tanh tile to tolist topk transpose unsqueeze
"""

# Tensor's operators. Python calls them, so the source does not name them.
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_LOGICAL = ("and", "or", "invert", "eq", "ne", "lt", "le", "gt", "ge")
_OTHERS = ("neg", "getitem", "setitem", "iter", "len", "bool", "int", "float", "index")
_OPERATORS = [f"__{side}{name}__" for name in _BINARY for side in ("", "r", "i")]
_OPERATORS += [f"__{name}__" for name in (*_LOGICAL, *_OTHERS)]
_PROPERTIES = ("T", "dtype", "ndim", "place", "shape", "stop_gradient")

_last: CallGraph | None = None


def used_operations() -> CallGraph:
    """As they are now."""
    global _last
    if (graph := _last) is None or not graph.is_current():
        graph = CallGraph()
        for owner, names in (*FUNCTIONS.items(), *(() if ONLY_CPU_EXISTS else ON_ACCELERATORS.items())):
            for name in names.split():
                graph.add_member(owner, name)
        for name in (*METHODS.split(), *_OPERATORS, *_PROPERTIES):
            for cls in tensor_classes(name):
                graph.add_member(cls, name)
        for cls, name in product((Layer, Linear), ("__getattr__", "__getattribute__")):
            graph.add_member(cls, name)  # we read weights past them
        graph.add(embedding, "embedding")  # which we bound on import
        _last = graph
    return graph


@untraced
def replaced_operation() -> str | None:
    """The name of one that is not Paddle's own, if there is one."""
    return used_operations().replaced
