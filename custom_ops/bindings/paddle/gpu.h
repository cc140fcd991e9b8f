// The ops' way to the CUDA kernels. Those are a library of their own (gpu/), built and loaded only when the
// `cuda` backend is first used, which may be long after the ops were registered.
#pragma once

#include "api/kernels.h"
#include "paddle/extension.h"

namespace pf::custom_op {

// Queues a job whose tensors are on the place of `first`, or throws.
using GpuRunner = void(const paddle::Tensor& first, Job job);

inline GpuRunner* gpu_runner = nullptr;

}  // namespace pf::custom_op

extern "C" {
[[gnu::visibility("default")]] pf::custom_op::GpuRunner pf_run_on_gpu;  // the CUDA library's
[[gnu::visibility("default")]] void pf_set_gpu_runner(pf::custom_op::GpuRunner* runner);  // the ops'
}
