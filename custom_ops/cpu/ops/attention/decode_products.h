// The two products of decode attention. They read K and V where they lie, in any dtype, and widen each
// vector once in a register for all the rows of a tile.
#pragma once

#include <utility>

#include "cpu/gemm/tile.h"
#include "cpu/ops/attention/group.h"

namespace pf::cpu::PF_TARGET {

constexpr int64_t kDecodeShare = 256;  // keys a task; fixed, so that the result ignores the thread count

// Keys that stay in the first-level cache, with as many prefetched ones, while every tile reads them.
constexpr int64_t kDecodeBlock = kLanes == 8 ? 16 : 32;

// Tiles of kDecodeRows x 4 sums, with a vector for each row and one more, fill 16 or 31 registers.
constexpr int kDecodeRows = kLanes == 16 ? 6 : 3;

// Where each row of a share's K lies, and then of its V. Both products ask for the row kDecodeBlock places
// on, so that reading never pauses, from page to page or from K to V.
template <class T>
struct KeyRows {
  const T* rows[2 * kDecodeShare + kDecodeBlock];
  int64_t count, padded_count;  // the padding repeats the last row

  const T* const* k() const { return rows; }
  const T* const* v() const { return rows + padded_count; }

  // locate(x, to) fills `keys` pointers.
  template <class Locate>
  KeyRows(const AttentionArgs& a, int64_t keys, Locate locate)
      : count(keys), padded_count(round_up(keys, kLanes)) {
    const T** const values = rows + padded_count;
    locate(a.k, rows);
    locate(a.v, values);
    std::fill(rows + count, values, rows[count - 1]);
    std::fill(values + count, values + padded_count + kDecodeBlock, values[count - 1]);
  }
};

template <class T>
PF_INLINE void prefetch_channels(const T* first, int64_t channels) {
  for (int64_t i = 0; i < channels; i += 64 / sizeof(T)) __builtin_prefetch(first + i);
}

// scores[row][0 to kLanes] = the products of kRows queries with kLanes keys, for one of `tiles` tiles of
// rows. Prefetching four whole keys at once stalls AVX2 cores, so there the first two tiles each take two
// keys, a line at a time.
template <int kRows, class T>
PF_INLINE void score_tile(const float* queries, const T* const* keys, int64_t width, int64_t tile,
                          int64_t tiles, float* scores) {
  constexpr int kKeys = 4;
  const bool gradual = kLanes == 8 && tiles > 1;
  const int64_t lead = gradual && tile < 2 ? kDecodeBlock + 2 * tile : 0;  // 0: keys that are here already
  Vec lane_sums[kRows][kLanes];
  for (int first = 0; first < kLanes; first += kKeys) {
    Vec sums[kRows][kKeys];
    PF_UNROLL for (int key = 0; key < kKeys; ++key) {
      if (tile == 0 && !gradual) prefetch_channels(keys[first + key + kDecodeBlock], width);
      PF_UNROLL for (int row = 0; row < kRows; ++row) sums[row][key] = Vec{};
    }
    const T *ahead = keys[first + lead], *other = keys[first + lead + 1];
    for (int64_t i = 0; i < width; i += kLanes) {
      if constexpr (kLanes == 8) __builtin_prefetch(ahead + i);
      std::swap(ahead, other);
      Vec q[kRows];
      PF_UNROLL for (int row = 0; row < kRows; ++row) q[row] = load(queries + row * width + i);
      PF_UNROLL for (int key = 0; key < kKeys; ++key) {
        const Vec k = load(keys[first + key] + i);
        PF_UNROLL for (int row = 0; row < kRows; ++row) sums[row][key] += q[row] * k;
      }
    }
    PF_UNROLL for (int row = 0; row < kRows; ++row) {
      PF_UNROLL for (int key = 0; key < kKeys; ++key) lane_sums[row][first + key] = sums[row][key];
    }
  }
  PF_UNROLL for (int row = 0; row < kRows; ++row)
      store(scores + row * kDecodeShare, sum_each(lane_sums[row]));
}

// scores[row][kDecodeShare] = Q K^T, for queries[row][width]
template <class T>
void score_keys(const float* queries, int64_t rows, const KeyRows<T>& keys, int64_t width, float* scores) {
  for (int64_t key = 0; key < keys.count; key += kLanes) {
    for (int64_t row = 0; row < rows; row += kDecodeRows) {
      with_constant<kDecodeRows>(std::min<int64_t>(kDecodeRows, rows - row), [&](auto height) PF_LAMBDA {
        score_tile<height.value>(queries + row * width, keys.k() + key, width, row / kDecodeRows,
                                 ceil_div(rows, kDecodeRows), scores + row * kDecodeShare + key);
      });
    }
  }
}

// out[row][kVectors vectors from `channel`] += the weighted sum of `count` values
template <int kRows, int kVectors, class T>
PF_NOINLINE void value_tile(const float* weights, const T* const* values, int64_t count, int64_t channel,
                            bool prefetches, float* out, int64_t width) {
  Vec sums[kRows][kVectors];
  PF_UNROLL for (int row = 0; row < kRows; ++row) {
    PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] =
        load(out + row * width + channel + v * kLanes);
  }
  for (int64_t key = 0; key < count; ++key) {
    if (prefetches) prefetch_channels(values[key + kDecodeBlock] + channel, kVectors * kLanes);
    Vec weight[kRows];
    PF_UNROLL for (int row = 0; row < kRows; ++row) weight[row] = splat(weights[row * kDecodeShare + key]);
    PF_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec value = load(values[key] + channel + v * kLanes);
      PF_UNROLL for (int row = 0; row < kRows; ++row) sums[row][v] += weight[row] * value;
    }
  }
  PF_UNROLL for (int row = 0; row < kRows; ++row) {
    PF_UNROLL for (int v = 0; v < kVectors; ++v)
        store(out + row * width + channel + v * kLanes, sums[row][v]);
  }
}

// out[row][width] = P V, for weights[row][kDecodeShare]
template <class T>
void weigh_values(const float* weights, int64_t rows, const KeyRows<T>& keys, int64_t width, float* out) {
  constexpr int kVectors = 4;
  std::fill_n(out, rows * width, 0.f);
  for (int64_t key = 0; key < keys.count; key += kDecodeBlock) {
    const int64_t count = std::min(kDecodeBlock, keys.count - key);
    for (int64_t row = 0; row < rows; row += kDecodeRows) {
      const float* const tile_weights = weights + row * kDecodeShare + key;
      with_constant<kDecodeRows>(std::min<int64_t>(kDecodeRows, rows - row), [&](auto height) PF_LAMBDA {
        int64_t channel = 0;
        for (; channel + kVectors * kLanes <= width; channel += kVectors * kLanes) {
          value_tile<height.value, kVectors>(tile_weights, keys.v() + key, count, channel, row == 0,
                                             out + row * width, width);
        }
        for (; channel < width; channel += kLanes) {
          value_tile<height.value, 1>(tile_weights, keys.v() + key, count, channel, row == 0,
                                      out + row * width, width);
        }
      });
    }
  }
}

}  // namespace pf::cpu::PF_TARGET
