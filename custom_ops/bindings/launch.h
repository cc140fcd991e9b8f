// Sending checked arguments to the kernel for the tensors' device.
#pragma once

#include "bindings/tensors.h"

#ifdef PADDLE_WITH_CUDA
#include "cuda/kernels.h"
#endif

namespace pf::bindings {

#ifdef PADDLE_WITH_CUDA
// Each returns null, or why the job was not queued on the stream.
template <class Args>
const char* queue(const Args&, void*) {
  return "this op has no CUDA kernel";
}
inline const char* queue(const NormArgs& a, void* stream) { return pf_cuda_norm(&a, stream); }
inline const char* queue(const NormGradArgs& a, void* stream) {
  // Paddle's allocator orders reuse by stream, so the scratch may be released before the kernels have run.
  const int64_t floats = std::max<int64_t>(pf_cuda_norm_grad_scratch(&a), 1);
  Tensor scratch = paddle::empty({floats}, DataType::FLOAT32, paddle::DefaultGPUPlace());
  return pf_cuda_norm_grad(&a, scratch.data<float>(), stream);
}
inline const char* queue(const ActivationArgs& a, void* stream) { return pf_cuda_activation(&a, stream); }
inline const char* queue(const ActivationGradArgs& a, void* stream) {
  return pf_cuda_activation_grad(&a, stream);
}
inline const char* queue(const RopeArgs& a, void* stream) { return pf_cuda_rope(&a, stream); }
inline const char* queue(const PenaltyArgs& a, void* stream) { return pf_cuda_penalty(&a, stream); }

template <class Args>
void run_on_gpu(const Tensor& first, const Args& args) {
  // Paddle allocates on the current card, and Tensor::stream() is that card's current stream.
  const paddle::Place current = paddle::DefaultGPUPlace();
  require(first.place() == current, "the tensors are on ", first.place(), "; expected the current device, ",
          current);
  if (const char* failure = queue(args, first.stream())) {
    PADDLE_THROW(common::errors::Unavailable("no CUDA kernel was launched: %s", failure));
  }
}
#endif

template <class Args>
void run(const Call& call, const Args& args) {
#ifdef PADDLE_WITH_CUDA
  if (call.first().is_gpu()) return run_on_gpu(call.first(), args);
#endif
  require(call.on_host(), "the tensors are on ", call.first().place(), ", for which this op has no kernel");
  try {
    cpu::run(&args);
  } catch (const std::bad_alloc&) {
    PADDLE_THROW(common::errors::ResourceExhausted("there is no memory for the kernel's scratch space"));
  }
}

// Runs the call's only job, and returns its outputs.
template <class Args>
Tensors launch(Call& call, const Args& args) {
  run(call, args);
  return call.results();
}

}  // namespace pf::bindings
