// Every CUDA kernel, in one translation unit.
#include "cuda/activation.h"
#include "cuda/kernels.h"
#include "cuda/norm.h"
#include "cuda/paged.h"
#include "cuda/penalty.h"
#include "cuda/rope.h"

const char* pf_cuda_trial() { return pf::cuda::try_a_launch(); }

const char* pf_cuda_norm(const pf::NormArgs* args, void* stream) {
  return pf::cuda::norm_forward(*args, stream);
}

int64_t pf_cuda_norm_grad_scratch(const pf::NormGradArgs* args) { return pf::cuda::scratch_floats(*args); }

const char* pf_cuda_norm_grad(const pf::NormGradArgs* args, float* scratch, void* stream) {
  return pf::cuda::norm_backward(*args, scratch, stream);
}

const char* pf_cuda_activation(const pf::ActivationArgs* args, void* stream) {
  return pf::cuda::activation_forward(*args, stream);
}

const char* pf_cuda_activation_grad(const pf::ActivationGradArgs* args, void* stream) {
  return pf::cuda::activation_backward(*args, stream);
}

const char* pf_cuda_rope(const pf::RopeArgs* args, void* stream) {
  return pf::cuda::rope_rotate(*args, stream);
}

int64_t pf_cuda_paged_attention_scratch(const pf::AttentionArgs* args) {
  return pf::cuda::scratch_floats(*args);
}

const char* pf_cuda_paged_attention(const pf::AttentionArgs* args, float* scratch, void* stream) {
  return pf::cuda::paged_attention(*args, scratch, stream);
}

const char* pf_cuda_penalty(const pf::PenaltyArgs* args, void* stream) {
  return pf::cuda::penalize_repeats(*args, stream);
}
