// Sizing and launching a one-dimensional grid.
#pragma once

#include <cuda_runtime.h>

#include <climits>

#include "api/array.h"

#define PF_DEVICE __device__ __forceinline__
#define PF_UNROLL _Pragma("unroll")

namespace pf::cuda {

using Failure = const char*;  // null on success

constexpr int kWarp = 32, kBlock = 256, kMaxBlock = 1024;

PF_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Removes the fastest axis from a flat index, and returns the position along it.
PF_DEVICE int64_t take_axis(int64_t& index, int64_t size) {
  const int64_t rest = index / size, position = index - rest * size;
  index = rest;
  return position;
}

inline Failure failure_of(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <class... Parameters>
Failure launch(void (*kernel)(Parameters...), int64_t blocks, dim3 block, void* stream,
               Parameters... arguments) {
  if (blocks == 0) return nullptr;
  if (blocks > INT_MAX) return "the job needs more blocks than a grid holds";
  void* pointers[] = {&arguments..., nullptr};
  return failure_of(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), block, pointers, 0,
                                     static_cast<cudaStream_t>(stream)));
}

__global__ void empty_kernel() {}

// Loading the library asks nothing of the driver. Only a launch shows one that is too old for this code.
inline Failure try_a_launch() {
  if (const Failure failure = launch(empty_kernel, 1, dim3(1), nullptr)) return failure;
  return failure_of(cudaStreamSynchronize(nullptr));
}

// Of the current device. Without one it is 1, and the launch that follows says why.
inline int multiprocessors() {
  int device = 0, count = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

}  // namespace pf::cuda
