// What a kernel is asked to do: raw pointers, sizes and strides, for the CPU and for CUDA alike.
// Sizes and strides count elements. The caller has checked every shape and, on the CPU, every index.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PF_HOST_DEVICE __host__ __device__
#else
#define PF_HOST_DEVICE
#endif

namespace pf {

enum class DType : int32_t { kFloat32, kBFloat16, kFloat16, kInt8, kBool, kInt32, kInt64 };

PF_HOST_DEVICE constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::kInt64) return 8;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 1;
}

// A typed pointer. Null stands for an absent tensor, and stays null when offset.
struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  PF_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  PF_HOST_DEVICE Array operator+(int64_t elements) const {
    return {data ? static_cast<char*>(data) + elements * size_of(dtype) : nullptr, dtype};
  }
  // Element i of an int32 or int64 array.
  PF_HOST_DEVICE int64_t index_at(int64_t i) const {
    return dtype == DType::kInt64 ? static_cast<const int64_t*>(data)[i]
                                  : static_cast<const int32_t*>(data)[i];
  }
};

// [batch, token, head] -> a contiguous row. Every layout is a choice of strides.
struct Heads {
  Array base;
  int64_t batch_stride = 0, token_stride = 0, head_stride = 0;

  PF_HOST_DEVICE Array row(int64_t batch, int64_t token, int64_t head) const {
    return base + (batch * batch_stride + token * token_stride + head * head_stride);
  }
};

// sum = x + residual;  out = (sum - mean) / sqrt(variance + eps) * (weight + weight_offset) + bias
struct NormArgs {
  Array x, residual;   // [rows, width]; residual is optional
  Array weight, bias;  // [width], optional; an absent weight is 1
  Array out, sum;      // [rows, width] in x's dtype; sum is present with residual
  int64_t rows, width;
  float eps, weight_offset;
  bool centred;  // false takes the mean as 0: RMSNorm
};

struct NormGradArgs {
  Array x, weight;               // x is what was normalised: the sum, if there was a residual
  Array out_grad, sum_grad;      // in x's dtype; sum_grad is optional
  Array x_grad, residual_grad;   // the same values, each in its own dtype; residual_grad is optional
  Array weight_grad, bias_grad;  // [width], optional
  int64_t rows, width;
  float eps, weight_offset;
  bool centred;
};

enum class Activation : int32_t { kIdentity, kGelu, kGeluTanh, kQuickGelu, kSilu, kRelu };

// out = activation(x + bias) * up, with at most one of bias and up
struct ActivationArgs {
  Array x, up;  // [rows, width], rows `stride` apart: [gate | up] is one tensor with twice the stride
  Array bias;   // [width]
  Array out;    // [rows, width], contiguous
  int64_t rows, width, stride;
  Activation activation;
};

struct ActivationGradArgs {
  ActivationArgs forward;  // its `out` holds the incoming gradient
  Array x_grad, up_grad;   // laid out as x and up
  Array bias_grad;
};

// One tensor's heads, rotated from source to target. Heads come in `groups` runs of `heads`, as a
// merged projection interleaves them.
struct RopeStream {
  Heads source, target;
  int64_t groups, heads, source_group_stride, target_group_stride;
  Array cos, sin;  // [batch or 1, table_rows, width]
  int64_t table_batch_stride, table_row_stride, table_rows;
  int64_t width;  // channels rotated; the rest, or all if this is 0, are copied
};

struct RopeArgs {
  RopeStream streams[3];
  int32_t stream_count;
  Array positions;  // [batch or 1, tokens], optional: token i then takes row i
  int64_t positions_batch_stride;
  int64_t batch, tokens, head_dim;
  bool interleaved;
  bool transposed;  // apply the rotation's transpose, which is its gradient
};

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

constexpr int kMaxRank = 9;  // Paddle's

// out = softmax(x * scale + mask) over the last axis; out may be x
struct SoftmaxArgs {
  Array x, mask, out;
  int32_t rank;
  int64_t shape[kMaxRank], mask_strides[kMaxRank];
  float scale;
};

// In place: logits[row, id] is multiplied if negative, else divided, once for each id >= 0 in the row
struct PenaltyArgs {
  Array logits, ids;
  int64_t rows, vocabulary, history;
  float penalty;
};

constexpr int64_t kPanel = 16;

// Stored element (i, j) is at i * stride + j, or if packed at (j / kPanel) * stride + i * kPanel + j %
// kPanel.
struct Matrix {
  Array base;
  int64_t stride;
  bool packed = false;
  bool transposed = false;        // the matrix is the transpose of what is stored
  const float* scales = nullptr;  // one per stored column, for int8
};

struct LinearPart {
  Matrix weight;  // [depth, width]
  Array bias;     // [width], optional
  int64_t width;
};

// out = activation([x weight + bias for each part, side by side]) + residual
struct LinearArgs {
  Matrix x;  // [rows, depth]
  int64_t rows, depth;
  const LinearPart* parts;
  int32_t part_count;
  Array out;
  int64_t out_stride;
  Array residual = {};  // laid out as out, which it may be; optional
  Activation activation = Activation::kIdentity;
  bool gated = false;  // two equal parts: activation(first) * second
};

// losses[row] = logsumexp(hidden[row] weight) - its entry at labels[row]; 0 if that is ignore_index
struct CrossEntropyArgs {
  Array hidden, weight, labels;  // [rows, depth], [depth, vocabulary], [rows]
  float *losses, *lse;           // [rows]
  int64_t rows, depth, vocabulary, ignore_index;
};

struct CrossEntropyGradArgs {
  CrossEntropyArgs forward;        // its `losses` holds the incoming gradient
  Array hidden_grad, weight_grad;  // each optional
};

}  // namespace pf
