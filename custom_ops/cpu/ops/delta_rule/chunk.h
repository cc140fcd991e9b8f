// A chunk of one head's tokens, which the gated delta rule passes in a few matrix products.
//
// With S the state before the chunk, decay[i, j] the product of exp(g) over the tokens j + 1 to i, and
// from_start[i] that over 0 to i:
//
//   r_i   = v_i - from_start[i] S^T k_i - sum_{j < i} decay[i, j] (k_i . k_j) u_j,    u_i = beta_i r_i
//   out_i =       from_start[i] S^T q_i + sum_{j <= i} decay[i, j] (q_i . k_j) u_j
//   S'    =       from_start[last] S    + sum_j decay[last, j] k_j u_j^T
//
// Decays are running products, never quotients or differences of logarithms, so a strong one is just 0.
#pragma once

#include <cmath>

#include "api/delta_rule.h"
#include "cpu/gemm/tile.h"
#include "cpu/runtime/memory.h"

namespace pf::cpu::PF_TARGET::delta_rule {

// Products among a chunk's tokens then add a third to those with a state of 128 x 128.
constexpr int64_t kChunk = 32;

// Floats in rows of whole vectors.
struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  MatrixA left() const { return {data, stride, 1}; }
  MatrixA left_transposed() const { return {data, 1, stride}; }
  MatrixB right() const { return {data, stride}; }
  MatrixC replaced() const { return {data, stride}; }
  MatrixC added_to() const { return {data, stride, true}; }
  Rows from(int64_t row) const { return {(*this)[row], stride}; }
};

struct OwnRows : Rows {
  Scratch floats;

  OwnRows(int64_t rows, int64_t width) : Rows{nullptr, width}, floats(rows * width) { data = floats; }
};

PF_NOINLINE inline void product(const MatrixA& A, const Rows& B, const MatrixC& C, int64_t M, int64_t N,
                                int64_t K) {
  multiply(A, B.right(), C, M, N, K);
}

PF_NOINLINE inline void turn(const Rows& from, int64_t rows, int64_t columns, const Rows& to) {
  transpose(from.data, from.stride, rows, columns, to.data, to.stride);
}

// Lengths are whole vectors.
PF_INLINE void scale_row(const float* from, float factor, int64_t length, float* to) {
  for (int64_t i = 0; i < length; i += kLanes) store(to + i, load(from + i) * factor);
}
PF_INLINE void add_scaled_row(const float* from, float factor, int64_t length, float* to) {
  for (int64_t i = 0; i < length; i += kLanes) store(to + i, load(to + i) + load(from + i) * factor);
}
PF_INLINE float dot(const float* x, const float* y, int64_t length) {
  return sum_over(length, [&](int64_t i, auto) PF_LAMBDA { return load(x + i) * load(y + i); });
}

PF_NOINLINE inline void read_row(Array from, int64_t length, float* to) { widen(from, length, to); }
PF_NOINLINE inline void write_row(const float* from, int64_t length, Array to) { narrow(from, length, to); }
inline float read_scalar(Array from) { return MixedRow(from).load(0, 1)[0]; }
inline void write_scalar(float x, Array to) { MixedRow(to).store(0, splat(x), 1); }

// A head of q or k, normalised if the call says so, times `scale`. -> the factor that normalised it
inline float read_key(const DeltaRuleArgs& a, Array heads, int64_t row, int64_t key_head, float scale,
                      float* to) {
  const int64_t width = round_up(a.key_dim, kLanes);
  read_row(heads + (row * a.key_heads + key_head) * a.key_dim, a.key_dim, to);
  const float inverse = a.normalize_qk ? 1 / std::sqrt(dot(to, to, width) + 1e-6f) : 1;
  scale_row(to, inverse * scale, width, to);
  return inverse;
}

// One head's state, padded with zeros. A null `from` is all zeros.
inline void read_state(const DeltaRuleArgs& a, const float* from, const Rows& to) {
  std::fill_n(to.data, round_up(a.key_dim, kLanes) * to.stride, 0.f);
  for (int64_t i = 0; from && i < a.key_dim; ++i) std::copy_n(from + i * a.value_dim, a.value_dim, to[i]);
}
inline void write_state(const DeltaRuleArgs& a, const Rows& from, float* to) {
  for (int64_t i = 0; i < a.key_dim; ++i) std::copy_n(from[i], a.value_dim, to + i * a.value_dim);
}

// Its tokens are padded to whole vectors with ones that change nothing.
struct Chunk {
  const DeltaRuleArgs& a;
  const int64_t key_width = round_up(a.key_dim, kLanes), value_width = round_up(a.value_dim, kLanes);
  const OwnRows q{kChunk, key_width}, k{kChunk, key_width}, k_transposed{key_width, kChunk};
  const OwnRows r{kChunk, value_width}, u{kChunk, value_width};
  const OwnRows decay{kChunk, kChunk};    // 0 above the diagonal
  const OwnRows erasure{kChunk, kChunk};  // -decay * (k_i . k_j); read below the diagonal
  const OwnRows weights{kChunk, kChunk};  // decay * (q_i . k_j)
  const OwnRows scaled_keys{kChunk, key_width};
  float from_start[kChunk], beta[kChunk];
  int64_t first, tokens, rows;  // `first` among the call's rows

  explicit Chunk(const DeltaRuleArgs& a) : a(a) {}

  const float* to_end() const { return decay[rows - 1]; }
  Array value_row(Array heads, int64_t head, int64_t i) const {
    return heads + ((first + i) * a.heads + head) * a.value_dim;
  }

  // Reads up to kChunk of the `count` tokens from `row` on, and finds r and u.
  void solve(int64_t head, int64_t row, int64_t count, const Rows& state) {
    first = row, tokens = std::min(count, kChunk), rows = round_up(tokens, kLanes);
    read_keys(a.k, head, 1, k);
    read_gates(head);
    turn(k, rows, key_width, k_transposed);
    decayed_products(k, -1, erasure);
    product(k.left(), state, u.replaced(), rows, value_width, key_width);
    for (int64_t i = 0; i < rows; ++i) {
      i < tokens ? read_row(value_row(a.v, head, i), a.value_dim, r[i])
                 : void(std::fill_n(r[i], value_width, 0.f));
      add_scaled_row(u[i], -from_start[i], value_width, r[i]);
      if (i) product(erasure.from(i).left(), u, r.from(i).added_to(), 1, value_width, i);
      scale_row(r[i], beta[i], value_width, u[i]);
    }
  }

  // After `solve`.
  void read_queries(int64_t head) {
    read_keys(a.q, head, a.scale, q);
    decayed_products(q, 1, weights);
  }

  // From the state before the chunk to that after it. The two may be one.
  void advance(const Rows& state, const Rows& next) const {
    for (int64_t i = 0; i < rows; ++i) scale_row(k[i], to_end()[i], key_width, scaled_keys[i]);
    scale_row(state.data, from_start[rows - 1], key_width * value_width, next.data);
    product(scaled_keys.left_transposed(), u, next.added_to(), key_width, value_width, rows);
  }

 private:
  void read_keys(Array heads, int64_t head, float scale, const Rows& to) const {
    for (int64_t i = 0; i < tokens; ++i)
      read_key(a, heads, first + i, head / (a.heads / a.key_heads), scale, to[i]);
    std::fill(to[tokens], to[rows], 0.f);
  }

  void read_gates(int64_t head) {
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t at = (first + i) * a.heads + head;
      const float factor = i < tokens ? std::exp(read_scalar(a.g + at)) : 1;
      beta[i] = i < tokens ? read_scalar(a.beta + at) : 0;
      from_start[i] = i ? from_start[i - 1] * factor : factor;
      i ? scale_row(decay[i - 1], factor, kChunk, decay[i]) : void(std::fill_n(decay[0], kChunk, 0.f));
      decay[i][i] = 1;
    }
  }

  // to[i, j] = sign * decay[i, j] * (x_i . k_j)
  void decayed_products(const Rows& x, float sign, const Rows& to) const {
    product(x.left(), k_transposed, to.replaced(), rows, rows, key_width);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < rows; j += kLanes)
        store(to[i] + j, sign * load(decay[i] + j) * load(to[i] + j));
    }
  }
};

}  // namespace pf::cpu::PF_TARGET::delta_rule
