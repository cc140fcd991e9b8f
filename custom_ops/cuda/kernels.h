// The CUDA library's C interface. Each function queues its job on `stream`, a cudaStream_t of the current
// device, and does not wait. It returns null, or why the job was not queued.
#pragma once

#include "api/activation.h"
#include "api/attention.h"
#include "api/norm.h"
#include "api/penalty.h"
#include "api/rope.h"

#pragma GCC visibility push(default)
extern "C" {
// Runs an empty kernel, and alone among these waits for it: whether this driver and card take the library.
const char* pf_cuda_trial();

// RMSNorm only: no bias, not centred.
const char* pf_cuda_norm(const pf::NormArgs* args, void* stream);
// How many floats of device memory, aligned to 16 bytes, pf_cuda_norm_grad needs as `scratch`.
int64_t pf_cuda_norm_grad_scratch(const pf::NormGradArgs* args);
const char* pf_cuda_norm_grad(const pf::NormGradArgs* args, float* scratch, void* stream);

// SwiGLU and GeGLU only: `up` is present.
const char* pf_cuda_activation(const pf::ActivationArgs* args, void* stream);
const char* pf_cuda_activation_grad(const pf::ActivationGradArgs* args, void* stream);

// A position outside the table makes that token's rotated channels NaN. Norms are for the forward rotation
// of heads up to 256.
const char* pf_cuda_rope(const pf::RopeArgs* args, void* stream);

// Causal attention over pages only. A bad length, page or offset makes NaN of the queries that depend on it.
int64_t pf_cuda_paged_attention_scratch(const pf::AttentionArgs* args);
const char* pf_cuda_paged_attention(const pf::AttentionArgs* args, float* scratch, void* stream);

// An id past the vocabulary makes its row of logits NaN.
const char* pf_cuda_penalty(const pf::PenaltyArgs* args, void* stream);
}
#pragma GCC visibility pop
