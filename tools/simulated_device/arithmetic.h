// The arithmetic behind the simulated vendor ops: plain loops in double precision.

#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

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

inline Values RmsNorm(Values x, const Values& gamma, const Values& rstd) {
  for (size_t i = 0; i < x.size(); ++i) x[i] *= rstd[i / gamma.size()] * gamma[i % gamma.size()];
  return x;
}

// -> {dx, dgamma}
inline std::array<Values, 2> RmsNormGrad(const Values& x, const Values& gamma, const Values& rstd,
                                         const Values& dy) {
  const size_t width = gamma.size();
  Values dx(x.size()), dgamma(width), mean(rstd.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const double normed = x[i] * rstd[i / width];
    mean[i / width] += dy[i] * gamma[i % width] * normed / width;
    dgamma[i % width] += dy[i] * normed;
  }
  for (size_t i = 0; i < x.size(); ++i) {
    dx[i] = rstd[i / width] * (dy[i] * gamma[i % width] - x[i] * rstd[i / width] * mean[i / width]);
  }
  return {dx, dgamma};
}

// Attention over [tokens, heads, size], with the scale fixed at size^-0.5. A dense batch is packed
// sequences of equal length. As in real kernels, a row that sees no key is NaN.
struct Attention {
  Values q, k, v;
  int64_t heads, kv_heads, size;
  std::vector<int64_t> q_ends, k_ends;
  std::function<double(int64_t sequence, int64_t head, int64_t query, int64_t key)> bias;

  // Rows past the last sequence are never written.
  Values Forward() const {
    Values out(q.size(), NAN);
    ForEachRow([&](int64_t row, int64_t first, const Values& p) {
      for (int64_t d = 0; d < size; ++d) {
        out[row + d] = 0;
        for (size_t j = 0; j < p.size(); ++j) out[row + d] += p[j] * v[Key(first, j) + d];
      }
    });
    return out;
  }

  // -> {dq, dk, dv}
  std::array<Values, 3> Backward(const Values& dout) const {
    Values dq(q.size()), dk(k.size()), dv(v.size());
    ForEachRow([&](int64_t row, int64_t first, const Values& p) {
      double mean = 0;
      for (size_t j = 0; j < p.size(); ++j) mean += p[j] * Dot(&dout[row], &v[Key(first, j)]);
      for (size_t j = 0; j < p.size(); ++j) {
        const int64_t key = Key(first, j);
        const double dscore = p[j] * (Dot(&dout[row], &v[key]) - mean) / std::sqrt(size);
        for (int64_t d = 0; d < size; ++d) {
          dq[row + d] += dscore * k[key + d];
          dk[key + d] += dscore * q[row + d];
          dv[key + d] += p[j] * dout[row + d];
        }
      }
    });
    return {dq, dk, dv};
  }

  int64_t Key(int64_t first, int64_t j) const { return first + j * kv_heads * size; }

  double Dot(const double* a, const double* b) const {
    double sum = 0;
    for (int64_t d = 0; d < size; ++d) sum += a[d] * b[d];
    return sum;
  }

  // visit(offset of the query, offset of its first key, probabilities)
  template <typename Visit>
  void ForEachRow(Visit visit) const {
    for (size_t s = 0; s < q_ends.size(); ++s) {
      const int64_t q_start = s ? q_ends[s - 1] : 0, k_start = s ? k_ends[s - 1] : 0;
      Values p(k_ends[s] - k_start);
      for (int64_t i = q_start; i < q_ends[s]; ++i) {
        for (int64_t h = 0; h < heads; ++h) {
          const int64_t row = (i * heads + h) * size;
          const int64_t first = (k_start * kv_heads + h / (heads / kv_heads)) * size;
          for (size_t j = 0; j < p.size(); ++j) {
            p[j] = Dot(&q[row], &k[Key(first, j)]) / std::sqrt(size) + bias(s, h, i - q_start, j);
          }
          const double peak = *std::max_element(p.begin(), p.end());
          double total = 0;
          for (double& score : p) total += score = std::exp(score - peak);
          for (double& weight : p) weight /= total;
          visit(row, first, p);
        }
      }
    }
  }
};

}  // namespace simulated
