// Queueing a job on the CUDA kernels.
#include "api/shape.h"
#include "bindings/paddle/gpu.h"
#include "cuda/kernels.h"
#include "paddle/common/enforce.h"

namespace pf::custom_op {
namespace {

// Paddle's allocator orders reuse by stream, so scratch may be released before the kernels have run.
paddle::Tensor scratch_of(int64_t floats) {
  return paddle::empty({std::max<int64_t>(floats, 1)}, paddle::DataType::FLOAT32, paddle::DefaultGPUPlace());
}

// Each returns null, or why the job was not queued on the stream.
template <class Other>
const char* queue(Other, void*) {
  return "this op has no CUDA kernel";
}
const char* queue(const NormArgs* a, void* stream) { return pf_cuda_norm(a, stream); }
const char* queue(const NormGradArgs* a, void* stream) {
  return pf_cuda_norm_grad(a, scratch_of(pf_cuda_norm_grad_scratch(a)).data<float>(), stream);
}
const char* queue(const ActivationArgs* a, void* stream) { return pf_cuda_activation(a, stream); }
const char* queue(const ActivationGradArgs* a, void* stream) { return pf_cuda_activation_grad(a, stream); }
const char* queue(const RopeArgs* a, void* stream) { return pf_cuda_rope(a, stream); }
const char* queue(const AttentionArgs* a, void* stream) {
  return pf_cuda_paged_attention(a, scratch_of(pf_cuda_paged_attention_scratch(a)).data<float>(), stream);
}
const char* queue(const PenaltyArgs* a, void* stream) { return pf_cuda_penalty(a, stream); }

}  // namespace
}  // namespace pf::custom_op

void pf_run_on_gpu(const paddle::Tensor& first, pf::Job job) {
  // Paddle allocates on the current card, and Tensor::stream() is that card's current stream.
  const paddle::Place current = paddle::DefaultGPUPlace();
  pf::require(first.place() == current, "the tensors are on ", first.place(),
              "; expected the current device, ", current);
  void* const stream = first.stream();
  if (const char* failure = std::visit([&](auto args) { return pf::custom_op::queue(args, stream); }, job)) {
    PADDLE_THROW(common::errors::Unavailable("no CUDA kernel was launched: %s", failure));
  }
}
