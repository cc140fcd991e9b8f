// The part of CUDA that the kernels use, on host threads. With this folder on the include path, a C++
// compiler builds their source unchanged. A block's threads run at once, and blocks one after another.
#pragma once

#include <linux/futex.h>
#include <math.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

inline thread_local dim3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace shim {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;

// On a bare futex: a thousand threads that wake to one mutex take several times as long.
class Barrier {
 public:
  // Waits for `threads` threads, and returns whether any of them voted. Where a GPU would hang, it aborts.
  bool wait(unsigned threads, bool vote = false) {
    const unsigned round = round_;
    if (vote) votes_ = true;
    if (++waiting_ == threads) {
      outcome_ = votes_.exchange(false), waiting_ = 0, ++round_;
      syscall(SYS_futex, &round_, FUTEX_WAKE_PRIVATE, threads);
    }
    while (round_ == round) {
      const timespec patience{120, 0};
      if (syscall(SYS_futex, &round_, FUTEX_WAIT_PRIVATE, round, &patience) != 0 && errno == ETIMEDOUT) {
        std::fputs("some threads never reached a barrier or a shuffle\n", stderr);
        std::abort();
      }
    }
    return outcome_;
  }

 private:
  std::atomic<unsigned> waiting_ = 0, round_ = 0;
  std::atomic<bool> votes_ = false, outcome_ = false;
};

// Shuffles take turns with two sets of lanes, so that each needs only one barrier.
struct Warp {
  Barrier barrier;
  float lanes[2][kWarp];
};

inline Barrier block_barrier, block_end;
inline Warp warps[kMaxThreads / kWarp];
inline thread_local unsigned shuffles = 0;

inline unsigned threads() { return blockDim.x * blockDim.y; }

template <class... Parameters, size_t... i>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<i...>) {
  kernel(*static_cast<Parameters*>(arguments[i])...);
}

}  // namespace shim

inline int __syncthreads_or(int vote) { return shim::block_barrier.wait(shim::threads(), vote); }
inline void __syncthreads() { __syncthreads_or(0); }

// Among whole warps only.
inline float __shfl_xor_sync(unsigned, float value, unsigned flip) {
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, lane = thread % shim::kWarp;
  shim::Warp& warp = shim::warps[thread / shim::kWarp];
  float* const lanes = warp.lanes[shim::shuffles++ % 2];
  lanes[lane] = value;
  warp.barrier.wait(shim::kWarp);
  return lanes[lane ^ flip];
}

inline unsigned atomicOr(unsigned* word, unsigned bits) { return std::atomic_ref(*word).fetch_or(bits); }

inline float __uint_as_float(uint32_t x) { return std::bit_cast<float>(x); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
// As the device computes it, with the error of the product. A macro, since the C library has the name.
#define __expf(x) exp2f((x) * 1.44269504f)

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
// Few, so that a small tensor already makes each block take several rows.
inline cudaError_t cudaDeviceGetAttribute(int* count, cudaDeviceAttr, int) { return *count = 2, cudaSuccess; }

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t) {
  gridDim = grid, blockDim = block;
  if (grid.x == 0 || grid.y != 1 || shim::threads() == 0 || shim::threads() > shim::kMaxThreads) {
    return cudaErrorInvalidConfiguration;
  }
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < shim::threads(); ++thread) {
    threads.emplace_back([=] {
      threadIdx = {thread % block.x, thread / block.x};
      for (blockIdx = {0, 0}; blockIdx.x < grid.x; ++blockIdx.x) {
        if (blockIdx.x > 0) shim::block_end.wait(shim::threads());  // shared memory passes to this block
        shim::call(kernel, arguments, std::index_sequence_for<Parameters...>{});
      }
    });
  }
  return cudaSuccess;
}
