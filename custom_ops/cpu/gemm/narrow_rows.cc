#include "cpu/gemm/narrow_rows.h"

#include <cmath>

#include "cpu/gemm/quantize.h"

namespace pf::cpu::PF_TARGET {
namespace {

// Every output of the row is then infinite or NaN, so only the signs of the infinities matter.
GroupScale quantize_non_finite(const float* x, int8_t* to) {
  GroupScale group{kInfinity, 0};
  for (int i = 0; i < kGroup; ++i) {
    to[i] = (x[i] == kInfinity) - (x[i] == -kInfinity);
    group.offset -= 128 * to[i];
    if (x[i] != x[i]) group.scale = x[i];
  }
  return group;
}

// Lists the inputs above `limit`, and returns the largest magnitude among the rest.
float set_apart(const float* x, float limit, Outliers& outliers) {
  Vec largest = {};
  for (int first = 0; first < kGroup; first += kLanes) {
    const Vec magnitude = abs(load(x + first));
    largest = max(magnitude > limit ? Vec{} : magnitude, largest);
    for (uint32_t lanes = lane_mask(magnitude > limit); lanes; lanes &= lanes - 1) {
      const int position = first + __builtin_ctz(lanes);
      outliers.positions[outliers.count] = position;
      outliers.values[outliers.count++] = x[position];
    }
  }
  return max_of(largest);
}

}  // namespace

GroupScale quantize_group(const float* x, int64_t count, int8_t* to, Outliers* outliers) {
  Vec lane_max = {}, lane_mean = {};
  PF_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    lane_max = max(abs(load(x + i)), lane_max);
    lane_mean += abs(load(x + i)) * (0.5f / kGroup);  // scaled first, so that finite inputs give a finite sum
  }
  const float half_mean = sum_of(lane_mean);
  float largest = max_of(lane_max);
  if (outliers) outliers->count = 0;
  if (!(half_mean < kInfinity)) return quantize_non_finite(x, to);

  // The margin outweighs the sum's rounding, which keeps the count within kMax. Below kTiny the sum
  // underflows.
  constexpr float kMargin = 1.001f, kTiny = 0x1p-100f;
  const float limit = half_mean * (2 * kMargin * kOutlierRatio * kGroup / count);
  if (outliers && largest > limit && limit > kTiny) largest = set_apart(x, limit, *outliers);

  const float inverse = largest > 0x1p-120f ? 127 / largest : 0;
  Ints sum = {};
  PF_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Vec value = load(x + i);
    const Ints rounded = round_to_ints((abs(value) > largest ? Vec{} : value) * inverse);
    store_bytes(to + i, rounded);
    sum += rounded;
  }
  return {largest / 127, -128 * static_cast<int32_t>(sum_of(__builtin_convertvector(sum, Vec)))};
}

// An odd number of lines keeps a tile's rows in different cache sets.
NarrowRows::NarrowRows(const Unit& unit, DType dtype, int64_t M, int64_t K)
    : unit_(unit),
      dtype_(dtype),
      K_(K),
      groups_(ceil_div(K, kGroup)),
      stride_(groups_ * kGroup * size_of(dtype) + 64),
      memory_((M + 15) * stride_ + M * groups_ * (sizeof(GroupScale) + sizeof(Outliers))),
      elements_(static_cast<char*>(memory_.data())),
      scales_(reinterpret_cast<GroupScale*>(elements_ + (M + 15) * stride_)),
      outliers_(reinterpret_cast<Outliers*>(scales_ + M * groups_)) {}

void NarrowRows::store(int64_t row, int64_t column, const float* values, int64_t count) {
  float padded[kGroup];
  for (int64_t first = 0; first < count; first += kGroup) {
    const int64_t present = std::min(kGroup, count - first);
    const float* x = values + first;
    if (present < kGroup) {
      std::fill(std::copy_n(x, present, padded), padded + kGroup, 0.f);
      x = padded;
    }
    char* const to = elements_ + row * stride_ + (column + first) * size_of(dtype_);
    if (dtype_ == DType::kInt8) {
      const int64_t group = row * groups_ + (column + first) / kGroup;
      scales_[group] = quantize_group(x, present, reinterpret_cast<int8_t*>(to), outliers_ + group);
    } else {
      narrow(x, kGroup, {to, DType::kBFloat16});
    }
  }
}

void NarrowRows::multiply(const Matrix& B, const Block& block, float* C, int64_t c_stride) const {
  Product p{};
  p.a = elements_ + block.row * stride_;
  p.a_stride = stride_;
  p.scales = scales_ + block.row * groups_;
  p.scales_stride = groups_;
  p.panel_bytes = B.stride * size_of(dtype_);
  p.b = static_cast<const char*>(B.base.data) + block.column / kPanel * p.panel_bytes;
  p.c = C;
  p.c_stride = c_stride;
  p.rows = block.rows;
  p.panels = ceil_div(block.columns, kPanel);
  p.steps = round_up(ceil_div(K_ * size_of(dtype_), kWordBytes), unit_.step_multiple);
  unit_.multiply(p);
  if (dtype_ == DType::kInt8) add_outliers(B, block, C, c_stride);
}

// C[row, :] += value * B[k, :], for each outlier at (row, k)
void NarrowRows::add_outliers(const Matrix& B, const Block& block, float* C, int64_t c_stride) const {
  const int64_t panel_bytes = B.stride, columns = block.columns;
  const char* const first_panel = static_cast<const char*>(B.base.data) + block.column / kPanel * panel_bytes;
  for (int64_t m = 0; m < block.rows; ++m) {
    float* const c = C + m * c_stride;
    for (int64_t group = 0; group < groups_; ++group) {
      const Outliers& outliers = outliers_[(block.row + m) * groups_ + group];
      for (int i = 0; i < outliers.count; ++i) {
        const int64_t k = group * kGroup + outliers.positions[i];
        const float value = outliers.values[i];
        const char* const step = first_panel + k / kWordBytes * kStepBytes;
        for (uint64_t n = 0; n < uint64_t(columns); n += kLanes) {
          const Bits words = read<Bits>(step + n / kPanel * panel_bytes + n % kPanel * kWordBytes);
          const Ints weights = (Ints)(words >> k % kWordBytes * 8 & 0xff) - 128;
          PF_TARGET::store(c + n, load(c + n) + value * __builtin_convertvector(weights, Vec));
        }
      }
    }
  }
}

}  // namespace pf::cpu::PF_TARGET
