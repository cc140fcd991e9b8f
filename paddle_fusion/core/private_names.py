"""Every private Paddle name that the package uses, with its type. Any release of Paddle may change these.

A name is private if no public module's `__all__` exports it. tests/ops/test_private_names.py checks this list
against the package's source and against the installed Paddle.
"""

from collections.abc import Callable
from types import NoneType

# Module -> name -> type.
NAMES: dict[str, dict[str, object]] = {
    "paddle._C_ops": {
        "_run_custom_op": Callable,
        "add": Callable,
        "cast": Callable,
        "empty": Callable,
        "flash_attn": Callable,
        "fused_rms_norm_quant": Callable,
        "multiply": Callable,
        "swiglu": Callable,
        "transpose": Callable,
    },
    "paddle.amp": {"black_list": Callable},
    "paddle.base.core": {
        "AmpLevel": type,
        "DataType": type,
        "Place": type,
        "VarDesc": type,
        "_get_amp_attrs": Callable,
        "_get_amp_op_list": Callable,
        "_get_phi_kernel_name": Callable,
        "_get_registered_phi_kernels": Callable,
        "_has_grad": Callable,
        "eval_frame_skip_file_prefix": Callable,
        "get_all_op_names": Callable,
        "get_custom_device_count": Callable,
        "get_xpu_device_count": Callable,
        "get_xpu_device_op_support_types": Callable,
        "get_xpu_device_version": Callable,
        "load_op_meta_info_and_register_op": Callable,
        "set_eval_frame": Callable,
        "set_num_threads": Callable,
    },
    "paddle.base.core.eager": {
        "PyLayer": type,
        "_add_backward_final_hook": Callable,
        "_run_custom_op": Callable,
    },
    "paddle.base.core.eager.ops": {"empty": Callable, "empty_like": Callable},
    "paddle.base.dygraph": {"guard": Callable},
    "paddle.base.framework": {
        "EagerParamBase": type,
        "OpProtoHolder": type,
        "_current_expected_place_": Callable,
    },
    "paddle.base.proto.framework_pb2": {"AttrType": object},  # one of Protobuf's enumerations
    "paddle.distributed.communication.group": {"Group": type},
    "paddle.distributed.fleet": {"get_hybrid_communicate_group": Callable},
    "paddle.framework": {"_current_expected_place": Callable, "_get_paddle_place": Callable},
    "paddle.incubate.nn.attn_bias": {"LowerTriangularMask": type},
    "paddle.incubate.nn.functional": {"fused_dot_product_attention": Callable},
    "paddle.incubate.nn.memory_efficient_attention": {"memory_efficient_attention": Callable},
    "paddle.jit.dy2static": {"Call": Callable},
    "paddle.jit.dy2static.convert_call_func": {"StaticLayerWrapper": type},
    "paddle.nn.functional.flash_attention": {"flash_attn_unpadded": Callable},
    "paddle.nn.initializer.lazy_init": {"lazy_init_helper": Callable},
    "paddle.nn.layer.activation": dict.fromkeys(
        ("GELU", "ReLU", "Sigmoid", "Silu", "Softmax", "Swish", "Tanh"), type
    ),
    "paddle.nn.layer.common": dict.fromkeys(("Dropout", "Embedding", "Identity", "Linear"), type),
    "paddle.nn.layer.container": dict.fromkeys(("LayerDict", "LayerList", "Sequential"), type),
    "paddle.nn.layer.conv": dict.fromkeys(("Conv1D", "Conv2D", "Conv3D"), type),
    "paddle.nn.layer.loss": {"CrossEntropyLoss": type},
    "paddle.nn.layer.norm": {"LayerNorm": type},
    "paddle.pir": {"Value": type},
    "paddle.pir.core": {"_convert_into_value": Callable, "vartype_to_datatype": dict},
    "paddle.static": {"setitem": Callable},
    "paddle.utils": {"flatten": Callable, "map_structure": Callable},
    "paddle.utils.cpp_extension.extension_utils": {"load_op_meta_info_and_register_op": Callable},
    "paddle.version": {"commit": str, "full_version": str},
}

# Class -> attribute of its instances -> type.
ATTRIBUTES: dict[str, dict[str, object]] = {
    "AmpAttrs": {"_amp_dtype": str, "_amp_level": object},  # an `AmpLevel`
    "Conv2D": {"_kernel_size": list, "_stride": list},
    "Conv3D": {"_kernel_size": list, "_stride": list},
    "DenseTensor": {"_share_data_with": Callable, "set": Callable},
    "EagerParamBase": {"_grad_ivar": Callable, "_init_func": (Callable, NoneType)},
    "Embedding": {"_max_norm": (float, NoneType), "_padding_idx": (int, NoneType)},
    "Layer": {
        "_apply": Callable,
        "_buffers": dict,
        "_build_once": Callable,
        "_dtype": str,
        "_dygraph_call_func": Callable,
        "_forward_post_hooks": dict,
        "_forward_pre_hooks": dict,
        "_parameters": dict,
        "_state_dict_impl": Callable,
        "_sub_layers": dict,
    },
    "LayerNorm": {"_epsilon": float, "_normalized_shape": list},
    "LazyInitHelper": {"_state": bool},
    "OpProtoHolder": {"op_proto_map": dict},
    "Place": {"_equals": Callable, "custom_device_type": Callable, "set_place": Callable},
    "PyLayer": {"container": tuple},
    "Silu": {"_inplace": bool},
    "Softmax": {"_axis": int},
    "Tensor": {
        "__dlpack_c_exchange_api__": object,  # a capsule
        "_bump_inplace_version": Callable,
        "_copy_to": Callable,
        "_is_initialized": Callable,
        "_is_shared_buffer_with": Callable,
        "_place_str": str,
        "_register_grad_hook": Callable,
        "_share_underline_tensor_to": Callable,
        "get_tensor": Callable,
    },
}

# The package looks for these before it uses them, since Paddle 3.0 has none.
ONLY_IN_NEWER_PADDLES = {
    "fused_rms_norm_quant",
    "StaticLayerWrapper",
    "__dlpack_c_exchange_api__",
    "_inplace",
}
ONLY_IN_XPU_BUILDS = {"get_xpu_device_count", "get_xpu_device_op_support_types", "get_xpu_device_version"}
