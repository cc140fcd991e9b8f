// Attention, dense and packed.
#pragma once

#include "api/array.h"

namespace pf {

// [batch, head, query, key], bool or additive. A broadcast axis has stride 0.
struct Mask {
  Heads rows;
  int64_t key_stride = 0;  // 0 or 1
};

constexpr int64_t kUnlimited = int64_t{1} << 40;  // a window's reach, past any length and safe to add
constexpr int64_t kMaxHeadDim = 256;

struct AttentionArgs {
  Heads q, k, v, out;  // one dtype
  Mask mask;
  // Packed input: `batch` + 1 token offsets each, batch strides 0, and `queries` counts all tokens.
  Array query_offsets, key_offsets;
  float* lse;    // [batch or 1, heads, queries], optional
  float* stats;  // as lse, with (largest score, 1 / sum of exponentials) for backward; optional
  int64_t batch, queries, keys, heads, kv_heads, head_dim;
  int64_t left, right;            // query i sees keys i + keys - queries - left to i + keys - queries + right
  float scale, softcap, dropout;  // softcap 0: none
  uint32_t seed;
};

struct AttentionGradArgs {
  AttentionArgs forward;
  Heads out_grad, q_grad, k_grad, v_grad;
  const float* lse_grad;  // optional
};

}  // namespace pf
