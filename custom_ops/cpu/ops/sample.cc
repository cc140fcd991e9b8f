// Sampling. A token's weight is exp((logit - largest) / temperature), so the likeliest has 1, and a filter
// sets a weight to 0. Nothing sorts the whole vocabulary.
#include "api/sample.h"

#include <functional>
#include <numeric>
#include <vector>

#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"
#include "cpu/simd/math.h"

namespace pf::cpu::PF_TARGET {
namespace {

// Weights are summed in float32 within a block, and in float64 across blocks. A row is padded to whole
// blocks.
constexpr int64_t kBlock = 256;

std::vector<float> block_sums(const float* weights, int64_t padded) {
  std::vector<float> sums(padded / kBlock);
  for (size_t block = 0; block < sums.size(); ++block) {
    const float* const first = weights + block * kBlock;
    sums[block] = sum_over(kBlock, [&](int64_t i, auto) PF_LAMBDA { return load(first + i); });
  }
  return sums;
}

double total_of(const std::vector<float>& sums) { return std::accumulate(sums.begin(), sums.end(), 0.0); }

// -inf if any logit is NaN.
float largest_of(const float* logits, int64_t padded) {
  Vec largest = splat(-kInfinity);
  Ints nan = {};
  for (int64_t i = 0; i < padded; i += 2 * kLanes) {
    const Vec first = load(logits + i), second = load(logits + i + kLanes);
    largest = max(max(first, second), largest);
    nan |= (first != first) | (second != second);
  }
  return any(nan) ? -kInfinity : max_of(largest);
}

int64_t index_of(const float* logits, float present) {
  for (int64_t i = 0;; i += kLanes) {
    if (const uint32_t lanes = lane_mask(load(logits + i) == present)) return i + __builtin_ctz(lanes);
  }
}

// With a small k, most logits cost one comparison with the top of a heap.
float kth_largest(const float* logits, int64_t count, int64_t k) {
  std::vector<float> best(k);
  std::partial_sort_copy(logits, logits + count, best.begin(), best.end(), std::greater<>());
  return best.back();
}

// Keeps a token while those ranked above it hold less than top_p of the total. Among equal weights the
// higher index ranks first, as in Transformers.
void keep_top_p(float* weights, int64_t padded, float top_p) {
  const double total = total_of(block_sums(weights, padded));
  const float negligible = (1 - top_p) * total / (2 * padded);  // all such weights together lie in the tail
  std::vector<std::pair<float, int64_t>> ranked;
  for (int64_t i = 0; i < padded; ++i) {
    if (weights[i] > negligible) ranked.emplace_back(weights[i], i);
  }
  std::sort(ranked.begin(), ranked.end(), std::greater<>());
  std::fill_n(weights, padded, 0.f);
  const float limit = top_p * total;
  double above = 0;
  for (const auto& [weight, token] : ranked) {
    weights[token] = weight;
    if ((above += weight) >= limit) break;
  }
}

// Rounding may leave the draw past the last weight of a block or row; that last one then serves.
int64_t first_past(const float* weights, int64_t count, double& draw) {
  int64_t last = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (weights[i] == 0) continue;
    if (draw < weights[i]) return i;
    draw -= weights[i];
    last = i;
  }
  draw += weights[last];
  return last;
}

int64_t sample_row(const SampleArgs& a, int64_t row) {
  const int64_t count = a.vocab_size, padded = round_up(count, kBlock);
  const Filters filters = a.filters[row];
  const Scratch x(padded);  // the logits, and then the weights
  widen(a.logits + row * count, count, x);
  std::fill(x + count, x + padded, -kInfinity);

  const float largest = largest_of(x, padded);
  if (largest == -kInfinity) return -1;
  if (!(filters.temperature > 0)) return index_of(x, largest);

  const bool has_top_k = 1 <= filters.top_k && filters.top_k < double(count);
  const float least = has_top_k ? kth_largest(x, count, filters.top_k) : -kInfinity;
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Vec logit = load(x + i);
    const Vec weight = exp_no_overflow((logit - largest) / filters.temperature);
    store(x + i, logit == largest ? splat(1) : ((logit >= least) & (weight > 0)) ? weight : Vec{});
  }
  if (filters.top_p < 1) keep_top_p(x, padded, filters.top_p);
  for (int64_t i = 0; filters.min_p > 0 && i < padded; i += kLanes)
    store(x + i, load(x + i) < filters.min_p ? Vec{} : load(x + i));

  const std::vector<float> sums = block_sums(x, padded);
  double draw = a.draws[row] * total_of(sums);
  const int64_t first = first_past(sums.data(), sums.size(), draw) * kBlock;
  return first + first_past(x + first, kBlock, draw);
}

}  // namespace

void sample_tokens(const SampleArgs& a) {
  parallel_for(a.rows, threads_for(static_cast<double>(a.rows) * a.vocab_size),
               [&](int64_t row) { a.tokens[row] = sample_row(a, row); });
}

}  // namespace pf::cpu::PF_TARGET
