// Decode attention over pages: out = softmax(scale q K^T) V, with each K and V read once for up to eight of
// the query heads that share it. That is little arithmetic to a byte, so it uses no matrix unit.
//
// A block takes one token, those heads, and one split of the keys. Its teams take the split's keys in turn,
// and a thread holds eight channels of each. Every team keeps an online softmax of its own, so the loop has
// no barrier. The teams' states merge in shared memory and the splits' in a second kernel, both in order.
#pragma once

#include <algorithm>
#include <cfloat>

#include "api/attention.h"
#include "cuda/reduce.h"

namespace pf::cuda {

constexpr int kDecodeBlock = 128, kChannels = 8, kLeastTeam = 4;
static_assert(kChannels * kWarp >= kMaxHeadDim, "a team lies within a warp");

// Keys are split until each multiprocessor has blocks for a few waves, so that long rows even out with short
// ones. With fewer keys than this to a split, merging would cost more than attending.
constexpr int64_t kBlocksPerMultiprocessor = 8, kLeastSplitKeys = 128, kMaxSplits = 64;

struct DecodePlan {
  int64_t tokens;
  int64_t group;                // query heads to a key/value head
  int64_t slice_heads, slices;  // how a group is shared out among blocks
  int64_t splits;
  float* states;  // [tokens, heads, splits] stored states, if there is more than one split
};

// The softmax of some keys, for one channel: `weighted` sums exp(score - row_max) v, and `sum` the weights.
// A stored state is row_max, sum, and then every channel's `weighted`.
struct SoftmaxState {
  static constexpr int kHeader = 2;
  static constexpr float kNoKeys = -FLT_MAX;  // as row_max; -inf less itself would be NaN

  float row_max, sum, weighted;

  static PF_DEVICE SoftmaxState merge(const float* stored, int count, int stride, int channel) {
    SoftmaxState all{kNoKeys, 0, 0};
    for (int i = 0; i < count; ++i) all.row_max = fmaxf(all.row_max, stored[i * stride]);
    for (int i = 0; i < count; ++i, stored += stride) {
      const float share = __expf(stored[0] - all.row_max);
      all.sum += share * stored[1];
      all.weighted += share * stored[kHeader + channel];
    }
    return all;
  }
  // Each channel is stored by one thread.
  PF_DEVICE void store(float* stored, int channel) const {
    if (channel == 0) stored[0] = row_max, stored[1] = sum;
    stored[kHeader + channel] = weighted;
  }
  PF_DEVICE float output() const { return sum == 0 ? 0 : weighted / sum; }
};

// One head of q or of the output.
PF_DEVICE Array head_of(const AttentionArgs& a, const Heads& x, int64_t token, int64_t head) {
  return a.query_offsets ? x.row(0, token, head) : x.row(token, 0, head);
}

// A token sees the keys [begin, end) of its row: none if it is in no row, or an index that it needs is bad.
struct KeyRange {
  int64_t row, begin, end;
  bool bad;
};

// Every thread of the block must call it.
PF_DEVICE KeyRange key_range(const AttentionArgs& a, int64_t token) {
  int64_t row = token, later_queries = 0;
  if (const Array offsets = a.query_offsets) {
    bool bad = offsets.index_at(0) != 0 || offsets.index_at(a.batch) > a.queries;
    for (int64_t i = threadIdx.y * blockDim.x + threadIdx.x; i < a.batch; i += kDecodeBlock)
      bad |= offsets.index_at(i) > offsets.index_at(i + 1);
    if (__syncthreads_or(bad)) return {0, 0, 0, true};
    if (token >= offsets.index_at(a.batch)) return {};
    row = 0;
    for (int64_t past = a.batch; past - row > 1;) {
      const int64_t middle = (row + past) / 2;
      (offsets.index_at(middle) <= token ? row : past) = middle;
    }
    later_queries = offsets.index_at(row + 1) - 1 - token;
  }
  const int64_t length = a.paging.lengths.index_at(row);
  if (length < 0 || length > a.paging.table_stride * a.paging.page_size) return {0, 0, 0, true};
  const int64_t end = length - later_queries;
  if (end <= 0) return {};
  return {row, end - 1 > a.left ? end - 1 - a.left : 0, end, false};
}

// Walks a row's pages `step` keys at a time, with no division on the way.
struct PageCursor {
  int64_t entry;  // of the page table
  int place, entry_step, place_step, page_size;

  PF_DEVICE PageCursor(const Paging& paging, int64_t row, int64_t key, int step)
      : page_size(static_cast<int>(paging.page_size)) {
    place = static_cast<int>(take_axis(key, page_size)), entry = row * paging.table_stride + key;
    entry_step = step / page_size, place_step = step % page_size;
  }
  PF_DEVICE void advance() {
    entry += entry_step, place += place_step;
    if (place >= page_size) ++entry, place -= page_size;
  }
};

// A thread's channels of one head, as loaded. Its vectors lie a team apart, so a team's loads are contiguous.
template <class Access>
struct Channels {
  static constexpr int kLanes = Access::kLanes, kVectors = kChannels / kLanes;
  typename Access::Raw raw[kVectors];

  // Where in the head the thread's channel i lies.
  static PF_DEVICE int position(int i) {
    return (i / kLanes * blockDim.x + threadIdx.x) * kLanes + i % kLanes;
  }

  PF_DEVICE void load(Array x, int64_t at, int head_dim) {
    PF_UNROLL for (int i = 0; i < kChannels; i += kLanes) {
      if (position(i) < head_dim) raw[i / kLanes] = Access::load(x, at + position(i));
    }
  }
  PF_DEVICE Floats<kChannels> widen() const {
    Floats<kChannels> x;
    PF_UNROLL for (int i = 0; i < kChannels; ++i) x[i] = Access::widen(raw[i / kLanes])[i % kLanes];
    return x;
  }
};

// One team's online softmax, for kHeads queries.
template <class Access, int kHeads>
struct OnlineSoftmax {
  // Keys to a step: eight 16-byte loads in flight, or four where eight heads take 128 registers.
  static constexpr int kKeys = static_cast<int>(ceil_div(kHeads < 8 ? 4 : 2, Channels<Access>::kVectors));

  Floats<kChannels> q[kHeads];  // scaled
  Floats<kChannels> weighted[kHeads];
  Floats<kHeads> row_max, sum;

  // Takes in the first `present` of these keys. The others, and their values, are zero.
  PF_DEVICE void add(const Channels<Access> (&k)[kKeys], const Channels<Access> (&v)[kKeys], int present,
                     float softcap) {
    Floats<kKeys * kHeads> scores{};
    PF_UNROLL for (int j = 0; j < kKeys; ++j) {
      const Floats<kChannels> key = k[j].widen();
      PF_UNROLL for (int h = 0; h < kHeads; ++h) {
        PF_UNROLL for (int i = 0; i < kChannels; ++i) scores[h * kKeys + j] += q[h][i] * key[i];
      }
    }
    scores = sum_over_lanes(scores, blockDim.x);
    if (softcap != 0) {
      const float inverse = 1 / softcap;
      PF_UNROLL for (int i = 0; i < kKeys * kHeads; ++i) scores[i] = softcap * tanhf(scores[i] * inverse);
    }

    PF_UNROLL for (int h = 0; h < kHeads; ++h) {
      const float before = row_max[h];
      PF_UNROLL for (int j = 0; j < kKeys; ++j) {
        if (j >= present) scores[h * kKeys + j] = -INFINITY;
        row_max[h] = fmaxf(row_max[h], scores[h * kKeys + j]);
      }
      const float shrink = __expf(before - row_max[h]);
      sum[h] *= shrink;
      PF_UNROLL for (int i = 0; i < kChannels; ++i) weighted[h][i] *= shrink;
    }
    PF_UNROLL for (int j = 0; j < kKeys; ++j) {
      const Floats<kChannels> value = v[j].widen();
      PF_UNROLL for (int h = 0; h < kHeads; ++h) {
        const float weight = __expf(scores[h * kKeys + j] - row_max[h]);
        sum[h] += weight;
        PF_UNROLL for (int i = 0; i < kChannels; ++i) weighted[h][i] += weight * value[i];
      }
    }
  }
};

// The bound is the most blocks to a multiprocessor whose registers hold a step without spilling.
template <class Access, int kHeads>
__global__ void __launch_bounds__(kDecodeBlock, kHeads == 8   ? 2
                                                : kHeads == 4 ? 3
                                                              : 4)
    decode_kernel(const __grid_constant__ AttentionArgs a, DecodePlan plan) {
  using Own = Channels<Access>;
  constexpr int kKeys = OnlineSoftmax<Access, kHeads>::kKeys, kHeader = SoftmaxState::kHeader;
  const int teams = blockDim.y, head_dim = static_cast<int>(a.head_dim);
  int64_t token = blockIdx.x;  // a group's slices are neighbours, and so meet in the L2 cache
  const int64_t in_group = take_axis(token, plan.slices) * kHeads, kv_head = take_axis(token, a.kv_heads);
  const int64_t split = take_axis(token, plan.splits), first_head = kv_head * plan.group + in_group;
  const int heads = static_cast<int>(plan.group - in_group < kHeads ? plan.group - in_group : kHeads);

  OnlineSoftmax<Access, kHeads> softmax{};
  PF_UNROLL for (int h = 0; h < kHeads; ++h) {
    softmax.row_max[h] = SoftmaxState::kNoKeys;
    const Array q = head_of(a, a.q, token, first_head + h);
    PF_UNROLL for (int i = 0; i < kChannels; ++i) {
      if (h < heads && Own::position(i) < head_dim)
        softmax.q[h][i] = Scalars::load(q, Own::position(i))[0] * a.scale;
    }
  }

  // The host does not know the lengths, so each row shares out its own keys, in whole steps.
  const KeyRange range = key_range(a, token);
  const int step = teams * kKeys;
  const int64_t share = ceil_div(range.end - range.begin, plan.splits * step) * step;
  const int64_t begin = range.begin + split * share,
                end = begin + share < range.end ? begin + share : range.end;
  PageCursor cursor(a.paging, range.row, begin + threadIdx.y, teams);
  bool bad = range.bad;
  for (int64_t left = end - begin; left > 0; left -= step) {
    int64_t pages[kKeys] = {};
    int places[kKeys], present = 0;
    PF_UNROLL for (int j = 0; j < kKeys; ++j) {
      if (j * teams + threadIdx.y < left) pages[j] = a.paging.table.index_at(cursor.entry), ++present;
      places[j] = cursor.place;
      cursor.advance();
    }
    Own k[kKeys] = {}, v[kKeys] = {};
    PF_UNROLL for (int j = 0; j < kKeys; ++j) {
      const bool exists = 0 <= pages[j] && pages[j] < a.paging.pages;
      bad |= j < present && !exists;
      if (j >= present || !exists) continue;
      const int64_t at =
          pages[j] * a.k.batch_stride + kv_head * a.k.head_stride + places[j] * a.k.token_stride;
      k[j].load(a.k.base, at, head_dim), v[j].load(a.v.base, at, head_dim);
    }
    softmax.add(k, v, present, a.softcap);
  }

  __shared__ float of_teams[kHeads][kDecodeBlock * kChannels + kDecodeBlock / kLeastTeam * kHeader];
  const int stride = kHeader + blockDim.x * kChannels;
  PF_UNROLL for (int h = 0; h < kHeads; ++h) {
    PF_UNROLL for (int i = 0; i < kChannels; ++i) {
      const SoftmaxState own{softmax.row_max[h], bad ? not_a_number() : softmax.sum[h],
                             softmax.weighted[h][i]};
      own.store(of_teams[h] + threadIdx.y * stride, Own::position(i));
    }
  }
  __syncthreads();
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < heads * head_dim; i += kDecodeBlock) {
    const int h = i / head_dim, channel = i % head_dim;
    const SoftmaxState state = SoftmaxState::merge(of_teams[h], teams, stride, channel);
    if (plan.splits == 1) {
      Scalars::store(head_of(a, a.out, token, first_head + h), channel, {state.output()});
    } else {
      const int64_t slot = (token * a.heads + first_head + h) * plan.splits + split;
      state.store(plan.states + slot * (kHeader + head_dim), channel);
    }
  }
}

// A thread takes one channel of the output.
__global__ void __launch_bounds__(kDecodeBlock)
    merge_splits_kernel(const __grid_constant__ AttentionArgs a, DecodePlan plan) {
  int64_t token = int64_t{blockIdx.x} * kDecodeBlock + threadIdx.x;
  const int64_t channel = take_axis(token, a.head_dim), head = take_axis(token, a.heads);
  if (token >= plan.tokens) return;
  const int64_t stride = SoftmaxState::kHeader + a.head_dim;
  const float* const stored = plan.states + (token * a.heads + head) * plan.splits * stride;
  const SoftmaxState state = SoftmaxState::merge(stored, plan.splits, stride, channel);
  Scalars::store(head_of(a, a.out, token, head), channel, {state.output()});
}

inline DecodePlan plan_decode(const AttentionArgs& a) {
  DecodePlan plan{a.query_offsets ? a.queries : a.batch, a.kv_heads ? a.heads / a.kv_heads : 0, 1};
  while (plan.slice_heads < std::min<int64_t>(plan.group, 8)) plan.slice_heads *= 2;
  plan.slices = ceil_div(plan.group, plan.slice_heads);
  const int64_t blocks = std::max<int64_t>(plan.tokens * a.kv_heads * plan.slices, 1);
  const int64_t most_keys = std::min(a.paging.table_stride * a.paging.page_size, a.left + 1);
  const int64_t wanted = ceil_div(kBlocksPerMultiprocessor * multiprocessors(), blocks);
  plan.splits = std::clamp<int64_t>(std::min(wanted, most_keys / kLeastSplitKeys), 1, kMaxSplits);
  return plan;
}

inline int64_t scratch_floats(const AttentionArgs& a) {
  const DecodePlan plan = plan_decode(a);
  return plan.splits == 1 ? 0 : plan.tokens * a.heads * plan.splits * (SoftmaxState::kHeader + a.head_dim);
}

// k and v have one dtype and the same strides.
inline Failure paged_attention(const AttentionArgs& a, float* scratch, void* stream) {
  if (a.paging.page_size < 1 || a.paging.page_size > INT_MAX / 2 || a.right != 0)
    return "there is a CUDA kernel for causal attention over pages, and none for other attention";
  DecodePlan plan = plan_decode(a);
  plan.states = scratch;
  const DType dtype = a.k.base.dtype;
  const bool vectors = fits_vectors(lanes_of(dtype), dtype, {a.k.base, a.v.base}, {},
                                    {a.head_dim, a.k.batch_stride, a.k.head_stride, a.k.token_stride});
  const auto kernel = with_access(vectors, dtype, [&](auto access) {
    using Access = decltype(access);
    if (plan.slice_heads <= 2)
      return plan.slice_heads == 1 ? decode_kernel<Access, 1> : decode_kernel<Access, 2>;
    return plan.slice_heads == 4 ? decode_kernel<Access, 4> : decode_kernel<Access, 8>;
  });
  const int64_t team = std::max<int64_t>(ceil_div(a.head_dim, kChannels), kLeastTeam);
  const int64_t blocks = plan.tokens * plan.splits * a.kv_heads * plan.slices;
  const Failure failure = launch(kernel, blocks, teams_of_at_least(team, kDecodeBlock), stream, a, plan);
  if (failure || plan.splits == 1) return failure;
  const int64_t outputs = plan.tokens * a.heads * a.head_dim;
  return launch(merge_splits_kernel, ceil_div(outputs, kDecodeBlock), dim3(kDecodeBlock), stream, a, plan);
}

}  // namespace pf::cuda
