// Every Paddle op. One translation unit, since Paddle's headers take most of the compile time.
#include "bindings/activation.h"
#include "bindings/attention.h"
#include "bindings/cache.h"
#include "bindings/cross_entropy.h"
#include "bindings/eager.h"
#include "bindings/linear.h"
#include "bindings/norm.h"
#include "bindings/penalty.h"
#include "bindings/rope.h"
#include "bindings/signature.h"
#include "bindings/softmax.h"

const pf::python::DirectOps pf::python::kDirectOps{
    {"paddle_fusion_add_norm", direct<add_norm>},
    {"paddle_fusion_append_attention", direct<append_attention>},
    {"paddle_fusion_attention", direct<attention>},
    {"paddle_fusion_attention_varlen", direct<attention_varlen>},
    {"paddle_fusion_bias_act", direct<bias_act>},
    {"paddle_fusion_cached_attention", direct<cached_attention>},
    {"paddle_fusion_frozen_matmul", direct<frozen_matmul>},
    {"paddle_fusion_gated", direct<gated>},
    {"paddle_fusion_gated_merged", direct<gated_merged>},
    {"paddle_fusion_linear", direct<linear>},
    {"paddle_fusion_linear_cross_entropy", direct<linear_cross_entropy>},
    {"paddle_fusion_masked_softmax", direct<masked_softmax>},
    {"paddle_fusion_masked_softmax_inplace", direct<masked_softmax_inplace>},
    {"paddle_fusion_norm", direct<norm>},
    {"paddle_fusion_repetition_penalty", direct<repetition_penalty>},
    {"paddle_fusion_repetition_penalty_inplace", direct<repetition_penalty_inplace>},
    {"paddle_fusion_rope", direct<rope<false>>},
    {"paddle_fusion_rope_append", direct<rope_append>},
    {"paddle_fusion_rope_qk", direct<rope_qk>},
    {"paddle_fusion_rope_qkv", direct<rope_qkv>},
};

// Returns the Python functions (run_op, signature).
extern "C" PyObject* pf_python_functions(PyObject* run_custom_op, PyObject* is_grad_enabled) {
  static PyMethodDef run_op{"run_op", pf::python::run_op}, signature{"signature", pf::python::signature};
  return Py_BuildValue(
      "NN", PyCFunction_NewEx(&run_op, Py_BuildValue("OO", run_custom_op, is_grad_enabled), nullptr),
      PyCFunction_NewEx(&signature, is_grad_enabled, nullptr));
}
