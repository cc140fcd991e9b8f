// Sums across threads, always in the same order, so that results do not vary from run to run.
#pragma once

#include "cuda/access.h"

namespace pf::cuda {

// A team is the threads of one threadIdx.y: a power of two below a warp, or whole warps.
// This block has teams that cover `vectors` at `slots` a thread, as far as a block can.
inline dim3 teams_for(int64_t vectors, int slots) {
  const int64_t wanted = ceil_div(vectors, slots);
  unsigned team = 1;
  while (team < wanted && team < kMaxBlock) team += team < kWarp ? team : kWarp;
  return dim3(team, team < kBlock ? kBlock / team : 1);
}

// A block of `threads`, whose teams are the least power of two that holds `wanted` threads.
inline dim3 teams_of_at_least(int64_t wanted, unsigned threads) {
  unsigned team = 1;
  while (team < wanted) team *= 2;
  return dim3(team, threads / team);
}

// Gives each thread the sums over its run of `lanes` threads, a power of two, or at most over its warp.
// Every thread of the warp must call it.
template <int kCount>
PF_DEVICE Floats<kCount> sum_over_lanes(Floats<kCount> x, unsigned lanes) {
  PF_UNROLL for (unsigned step = kWarp / 2; step > 0; step /= 2) {
    if (step >= lanes) continue;
    PF_UNROLL for (int i = 0; i < kCount; ++i) x[i] += __shfl_xor_sync(0xffffffff, x[i], step);
  }
  return x;
}

// Gives each thread its team's sums. Every thread of the block must call it.
template <int kCount>
PF_DEVICE Floats<kCount> sum_over_team(Floats<kCount> x) {
  x = sum_over_lanes(x, blockDim.x);
  if (blockDim.x <= kWarp) return x;

  __shared__ Floats<kCount> of_warp[kMaxBlock / kWarp];
  const unsigned warps = blockDim.x / kWarp, first = threadIdx.y * warps, lane = threadIdx.x % kWarp;
  if (lane == 0) of_warp[first + threadIdx.x / kWarp] = x;
  __syncthreads();
  x = lane < warps ? of_warp[first + lane] : Floats<kCount>{};
  __syncthreads();  // the next call overwrites of_warp
  return sum_over_lanes(x, kWarp);
}

// to[column] = the sum of from[:, column]. `to` may be the first row of `from`. A block takes kWarp columns.
__global__ void __launch_bounds__(kMaxBlock)
    sum_rows_kernel(const float* from, int64_t rows, int64_t width, Array to) {
  __shared__ float partial[kWarp][kWarp];
  const int64_t column = int64_t{blockIdx.x} * kWarp + threadIdx.x;
  float sum = 0;
  for (int64_t row = threadIdx.y; row < rows && column < width; row += kWarp)
    sum += from[row * width + column];
  partial[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
  for (unsigned y = 1; y < blockDim.y; ++y) sum += partial[y][threadIdx.x];
  Scalars::store(to, column, {sum});
}

inline Failure sum_rows(const float* from, int64_t rows, int64_t width, Array to, void* stream) {
  const dim3 block(kWarp, rows < kWarp ? static_cast<unsigned>(rows) : kWarp);
  return launch(sum_rows_kernel, ceil_div(width, kWarp), block, stream, from, rows, width, to);
}

}  // namespace pf::cuda
