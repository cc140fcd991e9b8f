// Walking rows of any length and dtype, a vector at a time.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "api/array.h"
#include "cpu/simd/simd.h"

namespace pf::cpu::PF_TARGET {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// How many lanes of a vector are inside the row: `Whole`, or an int for the row's tail.
struct Whole {};

// Calls body(i, lanes) for the vector at each i.
template <class Body>
PF_INLINE void for_each_vector(int64_t length, Body body) {
  int64_t i = 0;
  PF_UNROLL_TWICE for (; i + kLanes <= length; i += kLanes) body(i, Whole{});
  if (i < length) body(i, static_cast<int>(length - i));
}

PF_INLINE Vec fill_tail(Vec x, Whole, float) { return x; }
PF_INLINE Vec fill_tail(Vec x, int lanes, float filler) { return lane_numbers() < lanes ? x : splat(filler); }

// The sum of term(i, lanes) over a row, in four chains to hide the latency of addition.
template <class Term>
PF_INLINE float sum_over(int64_t length, Term term) {
  Vec sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= length; i += 4 * kLanes) {
    PF_UNROLL for (int j = 0; j < 4; ++j) sums[j] += term(i + j * kLanes, Whole{});
  }
  for (; i + kLanes <= length; i += kLanes) sums[0] += term(i, Whole{});
  const int lanes = length - i;
  if (lanes != 0) sums[1] += fill_tail(term(i, lanes), lanes, 0);
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Elements of type T, read and written as floats.
template <class T>
struct Row {
  T* data;

  explicit Row(Array array) : data(static_cast<T*>(array.data)) {}
  PF_INLINE Vec load(int64_t i, Whole = {}) const { return PF_TARGET::load(data + i); }
  PF_INLINE void store(int64_t i, Vec x, Whole = {}) const { PF_TARGET::store(data + i, x); }
  // Asks for the line `distance` elements past vector i. With several vectors to a line, asking costs
  // more than it saves.
  PF_INLINE void prefetch(int64_t i, int64_t distance) const {
    if constexpr (kLanes * sizeof(T) == 64) __builtin_prefetch(data + distance + i, 0, 2);
  }

  // Lanes past the tail read as 0 and are not written.
  PF_NOINLINE Vec load(int64_t i, int lanes) const {
    T padded[kLanes] = {};
    std::memcpy(padded, data + i, lanes * sizeof(T));
    return PF_TARGET::load(padded);
  }
  PF_NOINLINE void store(int64_t i, Vec x, int lanes) const {
    T padded[kLanes];
    PF_TARGET::store(padded, x);
    std::memcpy(data + i, padded, lanes * sizeof(T));
  }
};

// From 16 MiB an output, with its inputs, outgrows a last-level cache, and is better written past it.
constexpr int64_t kMinStreamedFloats = 4 << 20;
constexpr int64_t kLineFloats = 16;

inline bool starts_a_line_of_floats(Array x) {
  return x.dtype == DType::kFloat32 && reinterpret_cast<uintptr_t>(x.data) % 64 == 0;
}

// For such an output, whose rows are whole cache lines.
struct StreamedRow : Row<float> {
  using Row::Row;
  using Row::store;
  PF_INLINE void store(int64_t i, Vec x, Whole) const { stream(data + i, x); }
};

// Carries a type as an argument, from which a function template deduces it.
template <class T>
struct Tag {};

// Calls body(Tag<Row<T>>) for a float dtype's T.
template <class Body>
PF_INLINE auto with_row_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(Tag<Row<float>>{});
  if (dtype == DType::kBFloat16) return body(Tag<Row<BFloat16>>{});
  return body(Tag<Row<Float16>>{});
}

// A row whose dtype is looked up at every access.
struct MixedRow {
  Array array;

  explicit MixedRow(Array array) : array(array) {}
  void prefetch(int64_t, int64_t) const {}
  template <class Lanes = Whole>
  Vec load(int64_t i, Lanes lanes = {}) const {
    if (array.dtype == DType::kFloat32) return Row<float>(array).load(i, lanes);
    if (array.dtype == DType::kBFloat16) return Row<BFloat16>(array).load(i, lanes);
    return Row<Float16>(array).load(i, lanes);
  }
  template <class Lanes = Whole>
  void store(int64_t i, Vec x, Lanes lanes = {}) const {
    if (array.dtype == DType::kFloat32) return Row<float>(array).store(i, x, lanes);
    if (array.dtype == DType::kBFloat16) return Row<BFloat16>(array).store(i, x, lanes);
    Row<Float16>(array).store(i, x, lanes);
  }
};

// Calls body(tag) with the row type that reads all the arrays present; MixedRow if their dtypes differ.
template <class Body>
PF_INLINE void with_row_type(Array first, std::initializer_list<Array> others, Body body) {
  for (const Array& other : others) {
    if (other && other.dtype != first.dtype) return body(Tag<MixedRow>{});
  }
  with_row_type(first.dtype, body);
}

inline Array floats(const float* data) { return {const_cast<float*>(data), DType::kFloat32}; }

template <class R>
PF_INLINE void widen_row(Tag<R>, Array from, int64_t length, float* to, float factor) {
  const R row(from);
  for_each_vector(length,
                  [&](int64_t i, auto lanes) PF_LAMBDA { store(to + i, row.load(i, lanes) * factor); });
}

// to[i] = from[i] * factor, with zeros up to the next whole vector.
PF_INLINE void widen(Array from, int64_t length, float* to, float factor = 1) {
  with_row_type(from.dtype, [&](auto type) PF_LAMBDA { widen_row(type, from, length, to, factor); });
}

template <class R>
PF_INLINE void narrow_row(Tag<R>, const float* from, int64_t length, Array to, float factor) {
  const R row(to);
  for_each_vector(length,
                  [&](int64_t i, auto lanes) PF_LAMBDA { row.store(i, load(from + i) * factor, lanes); });
}

// to[i] = from[i] * factor. `from` is padded to a whole vector.
PF_INLINE void narrow(const float* from, int64_t length, Array to, float factor = 1) {
  with_row_type(to.dtype, [&](auto type) PF_LAMBDA { narrow_row(type, from, length, to, factor); });
}

// A per-channel tensor as padded floats, or `absent` in every channel.
inline void widen_or_fill(Array from, int64_t length, float* to, float absent) {
  if (from) {
    widen(from, length, to);
  } else {
    std::fill_n(to, round_up(length, kLanes), absent);
  }
}

// to[i] += from[i], over whole vectors.
PF_INLINE void accumulate(const float* from, int64_t length, float* to) {
  for (int64_t i = 0; i < length; i += kLanes) store(to + i, load(to + i) + load(from + i));
}

inline void fill_zeros(Array to, int64_t length) {
  if (length > 0) std::memset(to.data, 0, length * size_of(to.dtype));
}

// to[j, i] = from[i, j], for sizes that are multiples of kLanes.
PF_INLINE void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                         int64_t to_stride) {
  for (int64_t i = 0; i < rows; i += kLanes) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      Vec block[kLanes];
      PF_UNROLL for (int r = 0; r < kLanes; ++r) block[r] = load(from + (i + r) * from_stride + j);
      transpose(block);
      PF_UNROLL for (int r = 0; r < kLanes; ++r) store(to + (j + r) * to_stride + i, block[r]);
    }
  }
}

}  // namespace pf::cpu::PF_TARGET
