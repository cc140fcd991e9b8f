// Queueing a job on the CUDA kernels.
#pragma once

#include "api/kernels.h"
#include "bindings/paddle/tensors.h"
#include "cuda/kernels.h"

namespace pf::custom_op {

// Each returns null, or why the job was not queued on the stream.
template <class Other>
const char* queue(Other, void*) {
  return "this op has no CUDA kernel";
}
inline const char* queue(const NormArgs* a, void* stream) { return pf_cuda_norm(a, stream); }
inline const char* queue(const NormGradArgs* a, void* stream) {
  // Paddle's allocator orders reuse by stream, so the scratch may be released before the kernels have run.
  const int64_t floats = std::max<int64_t>(pf_cuda_norm_grad_scratch(a), 1);
  paddle::Tensor scratch = paddle::empty({floats}, DataType::FLOAT32, paddle::DefaultGPUPlace());
  return pf_cuda_norm_grad(a, scratch.data<float>(), stream);
}
inline const char* queue(const ActivationArgs* a, void* stream) { return pf_cuda_activation(a, stream); }
inline const char* queue(const ActivationGradArgs* a, void* stream) {
  return pf_cuda_activation_grad(a, stream);
}
inline const char* queue(const RopeArgs* a, void* stream) { return pf_cuda_rope(a, stream); }
inline const char* queue(const PenaltyArgs* a, void* stream) { return pf_cuda_penalty(a, stream); }

inline void run_on_gpu(const paddle::Tensor& first, Job job) {
  // Paddle allocates on the current card, and Tensor::stream() is that card's current stream.
  const paddle::Place current = paddle::DefaultGPUPlace();
  require(first.place() == current, "the tensors are on ", first.place(), "; expected the current device, ",
          current);
  void* const stream = first.stream();
  if (const char* failure = std::visit([&](auto args) { return queue(args, stream); }, job)) {
    PADDLE_THROW(common::errors::Unavailable("no CUDA kernel was launched: %s", failure));
  }
}

}  // namespace pf::custom_op
