// The arithmetic behind the simulated vendor ops, in double precision.

#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "paddle/extension.h"

namespace simulated {

using Values = std::vector<double>;

// Half-split rotation of heads of `size` channels. angle(head, channel) -> {cos, sin}.
template <typename Angle>
Values Rotate(const Values& x, int64_t size, Angle angle) {
  Values y(x.size());
  for (int64_t i = 0; i < static_cast<int64_t>(x.size()); ++i) {
    const auto [cos, sin] = angle(i / size, i % size);
    y[i] = x[i] * cos + (i % size < size / 2 ? -x[i + size / 2] : x[i - size / 2]) * sin;
  }
  return y;
}

inline Values InverseRms(const Values& x, size_t width, double epsilon) {
  Values rstd(x.size() / width);
  for (size_t i = 0; i < x.size(); ++i) rstd[i / width] += x[i] * x[i] / width;
  for (double& r : rstd) r = 1 / std::sqrt(r + epsilon);
  return rstd;
}

inline Values ScaleRows(Values x, const Values& factors) {
  const size_t width = x.size() / factors.size();
  for (size_t i = 0; i < x.size(); ++i) x[i] *= factors[i / width];
  return x;
}

inline Values ScaleColumns(Values x, const Values& factors) {
  for (size_t i = 0; i < x.size(); ++i) x[i] *= factors[i % factors.size()];
  return x;
}

// `weighted` is what gamma multiplied in the forward pass: x * rstd, perhaps rounded. -> {dx, dgamma}
inline std::array<Values, 2> RmsNormGrad(const Values& x, const Values& gamma, const Values& rstd,
                                         const Values& weighted, const Values& dy) {
  const size_t width = gamma.size();
  Values dx(x.size()), dgamma(width), mean(rstd.size());
  for (size_t i = 0; i < x.size(); ++i) {
    mean[i / width] += dy[i] * gamma[i % width] * x[i] * rstd[i / width] / width;
    dgamma[i % width] += dy[i] * weighted[i];
  }
  for (size_t i = 0; i < x.size(); ++i) {
    dx[i] = rstd[i / width] * (dy[i] * gamma[i % width] - x[i] * rstd[i / width] * mean[i / width]);
  }
  return {dx, dgamma};
}

// op(a) op(b) for row-major matrices with these numbers of columns. Paddle's BLAS is quick enough for a
// model's shapes, and plain loops are not.
inline Values Product(const Values& a, int64_t a_columns, bool transpose_a, const Values& b,
                      int64_t b_columns, bool transpose_b) {
  const auto matrix = [](const Values& x, int64_t columns) {
    const std::vector<int64_t> shape{static_cast<int64_t>(x.size()) / columns, columns};
    return paddle::from_blob(const_cast<double*>(x.data()), shape, paddle::DataType::FLOAT64,
                             phi::DataLayout::NCHW, phi::CPUPlace());
  };
  const paddle::Tensor y =
      paddle::matmul(matrix(a, a_columns), matrix(b, b_columns), transpose_a, transpose_b);
  return {y.data<double>(), y.data<double>() + y.numel()};
}

// One head of one sequence, in a tensor of [tokens, heads, size].
struct Head {
  int64_t start, tokens, index, heads, size;

  int64_t Offset(int64_t token) const { return ((start + token) * heads + index) * size; }

  Values Of(const Values& whole) const {
    Values part(tokens * size);
    for (int64_t i = 0; i < tokens; ++i) std::copy_n(&whole[Offset(i)], size, &part[i * size]);
    return part;
  }

  void AddTo(Values& whole, const Values& part) const {
    for (int64_t i = 0; i < tokens; ++i) {
      for (int64_t d = 0; d < size; ++d) whole[Offset(i) + d] += part[i * size + d];
    }
  }
};

// Attention over [tokens, heads, size], with the scale fixed at size^-0.5. A dense batch is packed
// sequences of equal length. As in real kernels, a row that sees no key is NaN.
struct Attention {
  Values q, k, v;
  int64_t heads, kv_heads, size;
  std::vector<int64_t> q_ends, k_ends;
  std::function<double(int64_t sequence, int64_t head, int64_t query, int64_t key)> bias;

  // Rows past the last sequence are never written.
  Values Forward() const {
    Values out(q_ends.back() * heads * size);
    ForEachHead([&](Head query, Head key, const Values& p) {
      query.AddTo(out, Product(p, key.tokens, false, key.Of(v), size, false));
    });
    out.resize(q.size(), NAN);
    return out;
  }

  // -> {dq, dk, dv}
  std::array<Values, 3> Backward(const Values& dout) const {
    Values dq(q.size()), dk(k.size()), dv(v.size());
    const double scale = 1 / std::sqrt(size);
    ForEachHead([&](Head query, Head key, const Values& p) {
      const int64_t keys = key.tokens;
      const Values incoming = query.Of(dout);
      Values dscores = Product(incoming, size, false, key.Of(v), size, true);
      for (size_t row = 0; row < p.size(); row += keys) {
        const double mean = std::inner_product(&p[row], &p[row] + keys, &dscores[row], 0.0);
        for (size_t j = row; j < row + keys; ++j) dscores[j] = p[j] * (dscores[j] - mean) * scale;
      }
      query.AddTo(dq, Product(dscores, keys, false, key.Of(k), size, false));
      key.AddTo(dk, Product(dscores, keys, true, query.Of(q), size, false));
      key.AddTo(dv, Product(p, keys, true, incoming, size, false));
    });
    return {dq, dk, dv};
  }

  // visit(query head, its key head, probabilities [queries, keys])
  template <typename Visit>
  void ForEachHead(Visit visit) const {
    const double scale = 1 / std::sqrt(size);
    for (size_t s = 0; s < q_ends.size(); ++s) {
      const int64_t q_start = s ? q_ends[s - 1] : 0, k_start = s ? k_ends[s - 1] : 0;
      for (int64_t h = 0; h < heads; ++h) {
        const Head query{q_start, q_ends[s] - q_start, h, heads, size};
        const Head key{k_start, k_ends[s] - k_start, h / (heads / kv_heads), kv_heads, size};
        Values p = Product(query.Of(q), size, false, key.Of(k), size, true);
        for (int64_t i = 0; i < query.tokens; ++i) {
          double *row = &p[i * key.tokens], total = 0;
          for (int64_t j = 0; j < key.tokens; ++j) row[j] = row[j] * scale + bias(s, h, i, j);
          const double peak = *std::max_element(row, row + key.tokens);
          for (int64_t j = 0; j < key.tokens; ++j) total += row[j] = std::exp(row[j] - peak);
          for (int64_t j = 0; j < key.tokens; ++j) row[j] /= total;
        }
        visit(query, key, p);
      }
    }
  }
};

}  // namespace simulated
