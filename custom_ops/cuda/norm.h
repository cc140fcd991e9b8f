// RMSNorm. A team of threads keeps a row in registers between summing and scaling it, so it is read once.
// A row too wide for that is taken in chunks, and read twice.
#pragma once

#include <algorithm>

#include "api/norm.h"
#include "cuda/reduce.h"

namespace pf::cuda {

constexpr int kNormSlots = 4, kNormGradSlots = 2;  // vectors of each tensor that a thread holds
constexpr Failure kOnlyRmsNorm = "there is a CUDA kernel for RMSNorm, and none for LayerNorm or a bias";

// Calls body(slot, column) for this thread's vectors in the chunk that begins at column `start`.
template <class Access, int kSlots, class Body>
PF_DEVICE void for_each_slot(int64_t start, int64_t width, Body body) {
  PF_UNROLL for (int slot = 0; slot < kSlots; ++slot) {
    const int64_t column = start + (slot * blockDim.x + threadIdx.x) * Access::kLanes;
    if (column < width) body(slot, column);
  }
}

template <class Access>
PF_DEVICE Floats<Access::kLanes> load_gain(Array weight, float offset, int64_t column) {
  Floats<Access::kLanes> gain{};
  if (weight) {
    gain = Access::with_dtype(weight.dtype, [&](auto own) { return own.widen(own.load(weight, column)); });
  }
  PF_UNROLL for (int i = 0; i < Access::kLanes; ++i) gain[i] += weight ? offset : 1 + offset;
  return gain;
}

template <class Access, bool kAdds>
__global__ void __launch_bounds__(kMaxBlock) norm_kernel(NormArgs a) {
  constexpr int kLanes = Access::kLanes;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, at = row * a.width;
  const int64_t width = row < a.rows ? a.width : 0;  // a spare team only joins the barriers
  const int64_t chunk = blockDim.x * kNormSlots * kLanes;
  const auto slots = [&](int64_t start, auto body) { for_each_slot<Access, kNormSlots>(start, width, body); };

  typename Access::Raw x[kNormSlots] = {}, residual[kNormSlots] = {};
  const auto load = [&](int slot, int64_t column) {
    x[slot] = Access::load(a.x, at + column);
    if (kAdds) residual[slot] = Access::load(a.residual, at + column);
  };
  const auto total = [&](int slot) {  // unrounded
    Floats<kLanes> sum = Access::widen(x[slot]);
    if (kAdds) {
      const Floats<kLanes> other = Access::widen(residual[slot]);
      PF_UNROLL for (int i = 0; i < kLanes; ++i) sum[i] += other[i];
    }
    return sum;
  };

  float squares = 0;
  for (int64_t start = 0; start < width; start += chunk) {
    slots(start, load);
    slots(start, [&](int slot, int64_t column) {
      const Floats<kLanes> sum = total(slot);
      PF_UNROLL for (int i = 0; i < kLanes; ++i) squares += sum[i] * sum[i];
      if (kAdds) Access::store(a.sum, at + column, Access::narrow(sum));
    });
  }
  const float inverse = rsqrtf(sum_over_team<1>({squares})[0] / a.width + a.eps);
  for (int64_t start = 0; start < width; start += chunk) {
    if (width > chunk) slots(start, load);
    slots(start, [&](int slot, int64_t column) {
      const Floats<kLanes> gain = load_gain<Access>(a.weight, a.weight_offset, column);
      Floats<kLanes> out = total(slot);
      PF_UNROLL for (int i = 0; i < kLanes; ++i) out[i] = out[i] * inverse * gain[i];
      Access::store(a.out, at + column, Access::narrow(out));
    });
  }
}

inline Failure norm_forward(const NormArgs& a, void* stream) {
  if (a.centred || a.bias) return kOnlyRmsNorm;
  if (a.width == 0) return nullptr;
  const bool vectors =
      fits_vectors(lanes_of(a.x.dtype), a.x.dtype, {a.x, a.residual, a.out, a.sum}, {a.weight}, {a.width});
  return with_access(vectors, a.x.dtype, [&](auto access) {
    using Access = decltype(access);
    const dim3 block = teams_for(a.width / Access::kLanes, kNormSlots);
    return launch(a.residual ? norm_kernel<Access, true> : norm_kernel<Access, false>,
                  ceil_div(a.rows, block.y), block, stream, a);
  });
}

// With n the normalised row and g = out_grad * gain:  x_grad = (g - n mean(g n)) / deviation.
// Each team takes many rows, and leaves its share of the weight's gradient, out_grad * n, in its own row
// of `shares`. Only Scalars take a row in chunks: with Vectors that would spill registers.
template <class Access>
__global__ void __launch_bounds__(kMaxBlock) norm_grad_kernel(NormGradArgs a, Array shares) {
  constexpr int kLanes = Access::kLanes;
  const int64_t chunk = blockDim.x * kNormGradSlots * kLanes, first = int64_t{blockIdx.x} * blockDim.y;
  const bool chunked = kLanes == 1 && a.width > chunk;
  const auto for_each_chunk = [&](auto body) {
    body(0);
    for (int64_t start = chunk; chunked && start < a.width; start += chunk) body(start);
  };
  const auto gain_at = [&](int64_t column) { return load_gain<Access>(a.weight, a.weight_offset, column); };

  Floats<kLanes> share[kNormGradSlots] = {};
  const auto store_share = [&](int slot, int64_t column) {
    Access::with_dtype(DType::kFloat32, [&](auto floats) {
      floats.store(shares, (first + threadIdx.y) * a.width + column, floats.narrow(share[slot]));
    });
  };
  for (int64_t base = first; base < a.rows; base += int64_t{gridDim.x} * blockDim.y) {
    const int64_t row = base + threadIdx.y, at = row * a.width, width = row < a.rows ? a.width : 0;
    const auto slots = [&](int64_t start, auto body) {
      for_each_slot<Access, kNormGradSlots>(start, width, body);
    };
    typename Access::Raw x[kNormGradSlots] = {}, out_grad[kNormGradSlots] = {}, sum_grad[kNormGradSlots] = {};
    const auto load = [&](int slot, int64_t column) {
      x[slot] = Access::load(a.x, at + column);
      out_grad[slot] = Access::load(a.out_grad, at + column);
      if (a.sum_grad) sum_grad[slot] = Access::load(a.sum_grad, at + column);
    };

    Floats<2> sums{};  // of x x and of g x
    for_each_chunk([&](int64_t start) {
      slots(start, load);
      slots(start, [&](int slot, int64_t column) {
        const auto gain = gain_at(column);
        const auto value = Access::widen(x[slot]), incoming = Access::widen(out_grad[slot]);
        PF_UNROLL for (int i = 0; i < kLanes; ++i) {
          sums[0] += value[i] * value[i];
          sums[1] += incoming[i] * gain[i] * value[i];
        }
      });
    });
    sums = sum_over_team(sums);
    const float inverse = rsqrtf(sums[0] / a.width + a.eps), mean_gn = sums[1] * inverse / a.width;
    for_each_chunk([&](int64_t start) {
      if (chunked) slots(start, load);
      slots(start, [&](int slot, int64_t column) {
        if (chunked && shares) {  // the block is one team, whose share lives in memory
          share[slot][0] = base == first ? 0 : Scalars::load(shares, first * a.width + column)[0];
        }
        const auto gain = gain_at(column);
        const auto value = Access::widen(x[slot]), incoming = Access::widen(out_grad[slot]);
        auto grad = Access::widen(sum_grad[slot]);
        PF_UNROLL for (int i = 0; i < kLanes; ++i) {
          const float n = value[i] * inverse;
          grad[i] += (incoming[i] * gain[i] - n * mean_gn) * inverse;
          share[slot][i] += incoming[i] * n;
        }
        Access::store(a.x_grad, at + column, Access::narrow(grad));
        if (a.residual_grad) Access::store(a.residual_grad, at + column, Access::narrow(grad));
        if (chunked && shares) store_share(slot, column);
      });
    });
  }
  if (!shares || (chunked && a.rows > 0)) return;
  for_each_chunk([&](int64_t start) { for_each_slot<Access, kNormGradSlots>(start, a.width, store_share); });
}

// As many blocks as the device runs at once: more would only make more shares to add up.
struct NormGradGrid {
  bool vectors;
  dim3 block;
  int64_t blocks;

  explicit NormGradGrid(const NormGradArgs& a) {
    const int64_t lanes = lanes_of(a.x.dtype);
    vectors = a.width <= kMaxBlock * kNormGradSlots * lanes &&
              fits_vectors(lanes, a.x.dtype, {a.x, a.out_grad, a.sum_grad, a.x_grad, a.residual_grad},
                           {a.weight}, {a.width});
    block = teams_for(vectors ? a.width / lanes : a.width, kNormGradSlots);
    const int64_t resident = multiprocessors() * (kMaxBlock / (block.x * block.y));
    blocks = std::clamp<int64_t>(ceil_div(a.rows, block.y), 1, resident);
  }
};

inline int64_t scratch_floats(const NormGradArgs& a) {
  const NormGradGrid grid(a);
  return a.weight_grad ? grid.blocks * grid.block.y * a.width : 0;
}

inline Failure norm_backward(const NormGradArgs& a, float* scratch, void* stream) {
  if (a.centred || a.bias_grad) return kOnlyRmsNorm;
  if (a.width == 0) return nullptr;
  const NormGradGrid grid(a);
  const Array shares{a.weight_grad ? scratch : nullptr, DType::kFloat32};
  Failure failure = with_access(grid.vectors, a.x.dtype, [&](auto access) {
    return launch(norm_grad_kernel<decltype(access)>, grid.blocks, grid.block, stream, a, shares);
  });
  if (failure || !a.weight_grad) return failure;
  // The shares are [blocks, teams, width]. Adding the blocks first keeps the device busy on a narrow row.
  const int64_t teams = grid.block.y;
  if (teams == 1) return sum_rows(scratch, grid.blocks, a.width, a.weight_grad, stream);
  failure = sum_rows(scratch, grid.blocks, teams * a.width, shares, stream);
  return failure ? failure : sum_rows(scratch, teams, a.width, a.weight_grad, stream);
}

}  // namespace pf::cuda
