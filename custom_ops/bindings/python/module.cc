// paddle_fusion.native._kernels: the CPU kernels for eager calls. It uses Python's stable ABI and nothing of
// Paddle's C++, so one build serves every release of both.
#include "api/activation.h"
#include "api/attention.h"
#include "api/cache.h"
#include "api/convolution.h"
#include "api/cross_entropy.h"
#include "api/delta_rule.h"
#include "api/gated_norm.h"
#include "api/linear.h"
#include "api/moe.h"
#include "api/norm.h"
#include "api/pack.h"
#include "api/paged.h"
#include "api/penalty.h"
#include "api/rope.h"
#include "api/sample.h"
#include "api/softmax.h"
#include "bindings/python/decoder.h"
#include "bindings/python/dispatch.h"
#include "bindings/python/guards.h"
#include "bindings/python/settings.h"

namespace pf::python {
namespace {

PyMethodDef fast_function(const char* name, PyObject* (*function)(PyObject*, Arguments, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL};
}

struct OperatorEntry {
  PyMethodDef function;
  Runner runner;
};

template <class Operator>
OperatorEntry op(const char* name) {
  return {fast_function(name, call_operator), run_operator<Operator>};
}

// An operator that can be exported has its custom op's name, less "paddle_fusion_".
OperatorEntry operators[] = {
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
    op<WithHeadNorms<RopeQkv>>("normed_rope_qkv"),
    op<RopeQkvGrad>("rope_qkv_grad"),
    op<Attention>("attention"),
    op<AttentionGrad>("attention_grad"),
    op<AttentionVarlen>("attention_varlen"),
    op<AttentionVarlenGrad>("attention_varlen_grad"),
    op<GatedDeltaRule>("gated_delta_rule"),
    op<GatedDeltaRuleGrad>("gated_delta_rule_grad"),
    op<CausalConv1d>("causal_conv1d"),
    op<CausalConv1dGrad>("causal_conv1d_grad"),
    op<GatedNorm>("gated_norm"),
    op<GatedNormGrad>("gated_norm_grad"),
    op<RopeAppend>("rope_append"),
    op<CachedAttention>("cached_attention"),
    op<AppendAttention>("append_attention"),
    op<WithHeadNorms<RopeAppend>>("normed_rope_append"),
    op<WithHeadNorms<AppendAttention>>("normed_append_attention"),
    op<PagedWrite>("paged_write"),
    op<PagedAttention>("paged_attention"),
    op<MaskedSoftmax>("masked_softmax"),
    op<MaskedSoftmaxInPlace>("masked_softmax_inplace"),
    op<RepetitionPenalty>("repetition_penalty"),
    op<RepetitionPenaltyInPlace>("repetition_penalty_inplace"),
    op<Sample>("sample"),
    op<MoeRoute>("moe_route"),
    op<MoeExperts>("moe_experts"),
    op<DecoderStep>("decoder_step"),
    op<Linear>("linear"),
    op<Matmul>("matmul"),
    op<MatmulGrad>("matmul_grad"),
    op<FrozenMatmul>("frozen_matmul"),
    op<FrozenMatmulGrad>("frozen_matmul_grad"),
    op<LinearCrossEntropy<false>>("linear_cross_entropy"),
    op<LinearCrossEntropyGrad<false>>("linear_cross_entropy_grad"),
    op<LinearCrossEntropy<true>>("transposed_cross_entropy"),
    op<LinearCrossEntropyGrad<true>>("transposed_cross_entropy_grad"),
    op<Pack>("pack"),
    op<Unpack>("unpack"),
};

template <Owned (*kFunction)(Arguments, Py_ssize_t)>
PyObject* entry(PyObject*, Arguments arguments, Py_ssize_t count) {
  return guarded([&] { return kFunction(arguments, count); });
}

template <Owned (*kFunction)(Arguments, Py_ssize_t)>
PyMethodDef function(const char* name) {
  return fast_function(name, entry<kFunction>);
}

PyMethodDef functions[] = {
    function<run_decided>("run_decided"),
    function<signature_of>("signature"),
    function<positions_of>("positions_of"),
    function<is_unchanged>("is_unchanged"),
    function<bind_decoder>("bind_decoder"),
    function<weight_format>("weight_format"),
    function<unit_name<DType::kInt8>>("int8_unit"),
    function<unit_name<DType::kBFloat16>>("bfloat16_unit"),
    function<use_framework>("use_framework"),
    function<use_openmp>("use_openmp"),
    function<use_own_threads>("use_own_threads"),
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

Owned create_module() {
  Owned module = own(PyModule_Create(&definition));
  for (OperatorEntry& entry : operators) {
    const Owned runner = own(PyCapsule_New(reinterpret_cast<void*>(entry.runner), kRunnerName, nullptr));
    const Owned function = own(PyCFunction_NewEx(&entry.function, runner.get(), nullptr));
    checked(PyModule_AddObjectRef(module.get(), entry.function.ml_name, function.get()));
  }
  return module;
}

}  // namespace
}  // namespace pf::python

PyMODINIT_FUNC PyInit__kernels() { return pf::python::guarded(pf::python::create_module); }
