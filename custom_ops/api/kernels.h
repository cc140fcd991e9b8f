// Every kernel, by its name and the struct that holds its arguments.
#pragma once

#include <variant>

#define PF_KERNELS(X)                          \
  X(norm_forward, NormArgs)                    \
  X(norm_backward, NormGradArgs)               \
  X(activation_forward, ActivationArgs)        \
  X(activation_backward, ActivationGradArgs)   \
  X(rope_rotate, RopeArgs)                     \
  X(attention_forward, AttentionArgs)          \
  X(attention_backward, AttentionGradArgs)     \
  X(delta_rule_forward, DeltaRuleArgs)         \
  X(delta_rule_backward, DeltaRuleGradArgs)    \
  X(convolution_forward, ConvolutionArgs)      \
  X(convolution_backward, ConvolutionGradArgs) \
  X(gated_norm_forward, GatedNormArgs)         \
  X(gated_norm_backward, GatedNormGradArgs)    \
  X(paged_write, PagedWriteArgs)               \
  X(softmax_forward, SoftmaxArgs)              \
  X(penalize_repeats, PenaltyArgs)             \
  X(sample_tokens, SampleArgs)                 \
  X(route_tokens, RouteArgs)                   \
  X(mix_experts, ExpertsArgs)                  \
  X(decoder_step, DecoderStepArgs)             \
  X(linear_forward, LinearArgs)                \
  X(pack_weight, PackArgs)                     \
  X(unpack_weight, UnpackArgs)                 \
  X(cross_entropy_forward, CrossEntropyArgs)   \
  X(cross_entropy_backward, CrossEntropyGradArgs)

namespace pf {

// One launch of one kernel.
#define PF_ALTERNATIVE(name, Args) , const struct Args*
using Job = std::variant<std::monostate PF_KERNELS(PF_ALTERNATIVE)>;
#undef PF_ALTERNATIVE

}  // namespace pf
