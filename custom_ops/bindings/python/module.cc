// paddle_fusion.native._kernels: the CPU kernels for eager calls. It uses Python's stable ABI and nothing of
// Paddle's C++, so one build serves every release of both.
#include "api/activation.h"
#include "api/attention.h"
#include "api/cache.h"
#include "api/cross_entropy.h"
#include "api/linear.h"
#include "api/norm.h"
#include "api/pack.h"
#include "api/penalty.h"
#include "api/rope.h"
#include "api/softmax.h"
#include "bindings/python/call.h"
#include "bindings/python/settings.h"
#include "bindings/python/signature.h"

namespace pf::python {
namespace {

template <Owned (*kFunction)(Arguments, Py_ssize_t)>
PyMethodDef function(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(entry<kFunction>)), METH_FASTCALL};
}

template <class Operator>
PyMethodDef op(const char* name) {
  return function<run_operator<Operator>>(name);
}

// An operator that can be exported has its custom op's name, less "paddle_fusion_".
PyMethodDef functions[] = {
    op<Norm>("norm"),
    op<NormGrad>("norm_grad"),
    op<AddNorm>("add_norm"),
    op<AddNormGrad>("add_norm_grad"),
    op<Gated>("gated"),
    op<GatedGrad>("gated_grad"),
    op<GatedMerged>("gated_merged"),
    op<GatedMergedGrad>("gated_merged_grad"),
    op<BiasAct>("bias_act"),
    op<BiasActGrad>("bias_act_grad"),
    op<Rope>("rope"),
    op<RopeGrad>("rope_grad"),
    op<RopeQk>("rope_qk"),
    op<RopeQkv>("rope_qkv"),
    op<RopeQkvGrad>("rope_qkv_grad"),
    op<Attention>("attention"),
    op<AttentionGrad>("attention_grad"),
    op<AttentionVarlen>("attention_varlen"),
    op<AttentionVarlenGrad>("attention_varlen_grad"),
    op<RopeAppend>("rope_append"),
    op<CachedAttention>("cached_attention"),
    op<AppendAttention>("append_attention"),
    op<MaskedSoftmax>("masked_softmax"),
    op<MaskedSoftmaxInPlace>("masked_softmax_inplace"),
    op<RepetitionPenalty>("repetition_penalty"),
    op<RepetitionPenaltyInPlace>("repetition_penalty_inplace"),
    op<Linear>("linear"),
    op<Matmul>("matmul"),
    op<MatmulGrad>("matmul_grad"),
    op<FrozenMatmul>("frozen_matmul"),
    op<FrozenMatmulGrad>("frozen_matmul_grad"),
    op<LinearCrossEntropy>("linear_cross_entropy"),
    op<LinearCrossEntropyGrad>("linear_cross_entropy_grad"),
    op<Pack>("pack"),
    op<Unpack>("unpack"),
    function<signature>("signature"),
    function<weight_format>("weight_format"),
    function<use_framework>("use_framework"),
    function<use_openmp>("use_openmp"),
    function<num_threads>("num_threads"),
    function<set_num_threads>("set_num_threads"),
    function<isa>("isa"),
    function<cap_isa>("cap_isa"),
    function<list_names<cpu::known_isas>>("known_isas"),
    function<list_names<cpu::supported_isas>>("supported_isas"),
    function<list_names<cpu::feature_names>>("cpu_features"),
    function<release_free_memory>("release_free_memory"),
    {},
};

PyModuleDef definition{PyModuleDef_HEAD_INIT, "paddle_fusion.native._kernels", nullptr, -1, functions};

}  // namespace
}  // namespace pf::python

PyMODINIT_FUNC PyInit__kernels() { return PyModule_Create(&pf::python::definition); }
