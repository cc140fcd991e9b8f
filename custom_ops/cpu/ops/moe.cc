// Mixtures of experts. Tokens are sorted by expert, so each expert's weights are read once for all of its
// tokens. A token's bits depend on that token alone, as in a linear.
#include "api/moe.h"

#include <numeric>

#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"
#include "cpu/simd/math.h"

namespace pf::cpu::PF_TARGET {
namespace {

// Puts the `count` indices with the largest keys first, in order. No key is NaN.
void rank(std::vector<int64_t>& indices, int64_t count, const float* keys) {
  std::partial_sort(indices.begin(), indices.begin() + count, indices.end(),
                    [&](int64_t i, int64_t j) { return keys[i] > keys[j] || (keys[i] == keys[j] && i < j); });
}

class Router {
 public:
  explicit Router(const RouteArgs& a)
      : a_(a), padded_(round_up(a.experts, kLanes)), scores_(padded_), keys_(padded_), bias_(padded_) {
    widen_or_fill(a.bias, a.experts, bias_, 0);
  }

  void route(int64_t token) {
    score(a_.logits + token * a_.experts);
    list_candidates();
    rank(candidates_, a_.top_k, keys_);
    for (int64_t i = 0; i < a_.top_k; ++i) keys_[i] = scores_[candidates_[i]];
    if (a_.renormalize) renormalize(a_.logits + token * a_.experts);
    for (int64_t i = 0; i < a_.top_k; ++i) keys_[i] *= a_.scale;
    narrow(keys_, a_.top_k, a_.weights + token * a_.top_k);
    std::copy_n(candidates_.begin(), a_.top_k, a_.chosen + token * a_.top_k);
  }

 private:
  // Without a bias or groups the logits are the keys: their scores keep the order, but may round to one
  // value.
  void score(Array logits) {
    widen(logits, a_.experts, keys_);
    std::fill(keys_ + a_.experts, keys_ + padded_, -kInfinity);
    const float largest = *std::max_element(keys_ + 0, keys_ + a_.experts);
    const float total = sum_over(padded_, [&](int64_t i, auto) PF_LAMBDA {
      const Vec x = load(keys_ + i);
      const Vec weight = exp_no_overflow(a_.sigmoid ? (x < 0 ? x : -x) : x - largest);
      store(scores_ + i, a_.sigmoid ? (x < 0 ? weight : splat(1)) / (1 + weight) : weight);
      return weight;
    });
    for (int64_t i = 0; i < a_.experts; ++i) {
      if (!a_.sigmoid) scores_[i] /= total;
      if (a_.bias || a_.groups > 1) keys_[i] = scores_[i] + bias_[i];
      if (keys_[i] != keys_[i]) keys_[i] = kInfinity;  // so that the NaN is chosen, and shows
    }
  }

  // Divides the chosen scores, in keys_, by their sum. Scores so small that they may have underflowed are
  // proportional to exp(logit) under either scoring, and are formed again relative to the largest.
  void renormalize(Array logits) {
    constexpr float kTiny = 1e-9f;
    float* const weights = keys_;
    float total = std::accumulate(weights, weights + a_.top_k, 0.f);
    if (total < kTiny) {
      for (int64_t i = 0; i < a_.top_k; ++i)
        weights[i] = MixedRow(logits).load(candidates_[i], /*lanes=*/1)[0];
      const float largest = *std::max_element(weights, weights + a_.top_k);
      if (largest == -kInfinity) return void(std::fill_n(weights, a_.top_k, 0.f));
      for (int64_t i = 0; i < a_.top_k; ++i) weights[i] = exp_no_overflow(splat(weights[i] - largest))[0];
      total = std::accumulate(weights, weights + a_.top_k, 0.f);
    }
    for (int64_t i = 0; i < a_.top_k; ++i) weights[i] /= total;
  }

  void list_candidates() {
    const int64_t size = a_.experts / a_.groups, top = std::min(a_.group_top, size);
    std::vector<int64_t> groups(a_.groups);
    std::iota(groups.begin(), groups.end(), 0);
    if (a_.top_groups < a_.groups) {
      std::vector<float> sums(a_.groups), best(top);
      for (const int64_t group : groups) {
        const float* const keys = keys_ + group * size;
        std::partial_sort_copy(keys, keys + size, best.begin(), best.end(), std::greater<>());
        const float sum = std::accumulate(best.begin(), best.end(), 0.f);
        sums[group] = sum == sum ? sum : kInfinity;
      }
      rank(groups, a_.top_groups, sums.data());
    }
    candidates_.resize(a_.top_groups * size);
    for (int64_t i = 0; i < a_.top_groups; ++i)
      std::iota(&candidates_[i * size], &candidates_[i * size] + size, groups[i] * size);
  }

  const RouteArgs& a_;
  const int64_t padded_;
  const Scratch scores_, keys_, bias_;
  std::vector<int64_t> candidates_;
};

// The choices of a run of tokens, sorted by expert. A slot is a place in that order.
struct Sorted {
  std::vector<int64_t> starts;  // each expert's first slot, and then the end
  std::vector<int64_t> tokens;  // by slot
  std::vector<int64_t> slots;   // by choice; negative if it has no expert

  Sorted(const ExpertsArgs& a, int64_t begin, int64_t end)
      : starts(a.experts->size() + 1), slots((end - begin) * a.top_k, -1) {
    const auto expert_of = [&](size_t choice) { return a.chosen.index_at(begin * a.top_k + choice); };
    for (size_t choice = 0; choice < slots.size(); ++choice) {
      if (expert_of(choice) >= 0) ++starts[expert_of(choice) + 1];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    tokens.resize(starts.back());
    std::vector<int64_t> next = starts;
    for (size_t choice = 0; choice < slots.size(); ++choice) {
      if (expert_of(choice) >= 0)
        tokens[slots[choice] = next[expert_of(choice)]++] = begin + choice / a.top_k;
    }
  }

  int64_t rows(int64_t expert) const { return starts[expert + 1] - starts[expert]; }
};

// The expert's rows of `results` hold its tokens first, and then what it makes of them.
void run_expert(const ExpertsArgs& a, const Sorted& sorted, int64_t index, float* results) {
  const Expert& expert = (*a.experts)[index];
  const int64_t first = sorted.starts[index], rows = sorted.rows(index);
  const Array own = floats(results + first * a.hidden);
  for (int64_t row = 0; row < rows; ++row) {
    const MixedRow x(a.x + sorted.tokens[first + row] * a.hidden);
    const Row<float> copy(own + row * a.hidden);
    for_each_vector(a.hidden,
                    [&](int64_t i, auto lanes) PF_LAMBDA { copy.store(i, x.load(i, lanes), lanes); });
  }
  LinearArgs mlp = expert.gate_up.on(rows, own, {});
  const LinearArgs down = expert.down.on(rows, {}, own);
  mlp.next = &down;
  linear_forward(mlp);
}

// One thread takes a whole expert, whose hidden layer then stays in its cache. Only an expert that would keep
// the other threads waiting is shared among them.
void run_experts(const ExpertsArgs& a, const Sorted& sorted, float* results) {
  constexpr int64_t kReadRows = 8;  // reading a weight takes about as long as this many rows of arithmetic
  std::vector<int64_t> used;
  for (size_t expert = 0; expert < a.experts->size(); ++expert) {
    if (sorted.rows(expert) > 0) used.push_back(expert);
  }
  std::sort(used.begin(), used.end(), [&](int64_t i, int64_t j) { return sorted.rows(i) > sorted.rows(j); });
  const int64_t work = sorted.tokens.size() + kReadRows * used.size();
  size_t shared = 0;
  while (shared < used.size() && (sorted.rows(used[shared]) + kReadRows) * 2 * num_threads() > work)
    run_expert(a, sorted, used[shared++], results);
  parallel_for(used.size() - shared, num_threads(),
               [&](int64_t i) { run_expert(a, sorted, used[shared + i], results); });
}

void sum_choices(const ExpertsArgs& a, int64_t token, const int64_t* slots, const float* results,
                 float* sum) {
  widen_or_fill(a.residual + token * a.hidden, a.hidden, sum, 0);
  const MixedRow weights(a.weights + token * a.top_k);
  for (int64_t choice = 0; choice < a.top_k; ++choice) {
    if (slots[choice] < 0) continue;
    const float weight = weights.load(choice, /*lanes=*/1)[0];
    const Row<float> result(floats(results + slots[choice] * a.hidden));
    for_each_vector(a.hidden, [&](int64_t i, auto lanes) PF_LAMBDA {
      store(sum + i, load(sum + i) + weight * result.load(i, lanes));
    });
  }
  narrow(sum, a.hidden, a.out + token * a.hidden);
}

}  // namespace

void route_tokens(const RouteArgs& a) {
  parallel_rows(a.tokens, 4 * kExpWork * a.experts, [&](int64_t begin, int64_t end) {
    Router router(a);
    for (int64_t token = begin; token < end; ++token) router.route(token);
  });
}

void mix_experts(const ExpertsArgs& a) {
  constexpr int64_t kMaxTokens = 2048;  // bounds the memory, and still gives an expert some hundred rows
  for (int64_t first = 0; first < a.tokens; first += kMaxTokens) {
    const int64_t count = std::min(kMaxTokens, a.tokens - first);
    const Sorted sorted(a, first, first + count);
    const Buffer memory(sorted.tokens.size() * a.hidden * sizeof(float));
    float* const results = reinterpret_cast<float*>(memory.data());
    run_experts(a, sorted, results);
    parallel_rows(count, (a.top_k + 1) * a.hidden, [&](int64_t begin, int64_t end) {
      const Scratch sum(round_up(a.hidden, kLanes));
      for (int64_t i = begin; i < end; ++i)
        sum_choices(a, first + i, sorted.slots.data() + i * a.top_k, results, sum);
    });
  }
}

}  // namespace pf::cpu::PF_TARGET
