// Masked softmax. A row is worked on in float32 scratch, so the output may be the input.
#include "api/softmax.h"

#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"
#include "cpu/ops/scores.h"
#include "cpu/simd/subnormals.h"

namespace pf::cpu::PF_TARGET {
namespace {

// The mask is widened a piece at a time, so that it takes no scratch of the row's size.
constexpr int64_t kMaskPiece = 2048;

Array mask_of_row(const SoftmaxArgs& a, int64_t row) {
  int64_t offset = 0;
  for (int axis = a.rank - 2; axis >= 0; --axis) {
    offset += row % a.shape[axis] * a.mask_strides[axis];
    row /= a.shape[axis];
  }
  return a.mask + offset;
}

void apply_mask(Array mask, int64_t stride, int64_t width, float* scores) {
  alignas(64) float bias[kMaskPiece];
  for (int64_t first = 0; first < width; first += kMaskPiece) {
    const int64_t length = std::min(kMaskPiece, width - first);
    load_mask(mask + first * stride, stride, length, bias);
    mask_scores(bias, length, scores + first);
  }
}

void softmax_rows(const SoftmaxArgs& a, int64_t begin, int64_t end, float* scores) {
  const FlushSubnormals flush;
  const int64_t width = a.shape[a.rank - 1];
  for (int64_t row = begin; row < end; ++row) {
    widen(a.x + row * width, width, scores, a.scale);
    if (a.mask) apply_mask(mask_of_row(a, row), a.mask_strides[a.rank - 1], width, scores);
    const SoftmaxState state = exponentiate(scores, width);
    narrow(scores, width, a.out + row * width, reciprocal_or_zero(state.sum));
  }
}

}  // namespace

void softmax_forward(const SoftmaxArgs& a) {
  const int64_t width = a.shape[a.rank - 1];
  int64_t rows = 1;
  for (int axis = 0; axis < a.rank - 1; ++axis) rows *= a.shape[axis];
  parallel_rows_in_place(
      rows, kExpWork * width, round_up(width, kLanes),
      [&](int64_t begin, int64_t end, float* scores) { softmax_rows(a, begin, end, scores); });
}

}  // namespace pf::cpu::PF_TARGET
