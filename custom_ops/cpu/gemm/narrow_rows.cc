#include "cpu/gemm/narrow_rows.h"

#include <cmath>
#include <vector>

#include "cpu/gemm/quantize.h"
#include "cpu/gemm/tile.h"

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

struct Outlier {
  int64_t k;
  int32_t row;
  float value;
};

// C[row, :] += value * B[k, :], for outliers in order of their rows
template <int kPanels>
void add_outliers(const std::vector<Outlier>& outliers, const Product& p) {
  constexpr int kVectors = kPanels * kPanel / kLanes;
  const int64_t panel_bytes = p.panel_bytes;
  for (auto outlier = outliers.begin(), end = outliers.end(); outlier != end;) {
    const int32_t row = outlier->row;
    float* const c = p.c + row * p.c_stride;
    Vec sums[kVectors];
    PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = load(c + v * kLanes);
    for (; outlier != end && outlier->row == row; ++outlier) {
      const uint64_t k = outlier->k;
      const char* const b = p.b + k / kWordBytes * kStepBytes;
      const Bits shift = Bits{} + uint32_t(k % kWordBytes * 8);
      PF_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Bits words =
            read<Bits>(b + v * kLanes / kPanel * panel_bytes + v * kLanes % kPanel * kWordBytes);
        sums[v] += outlier->value * __builtin_convertvector((Ints)(words >> shift & 0xff) - 128, Vec);
      }
    }
    PF_UNROLL for (int v = 0; v < kVectors; ++v) store(c + v * kLanes, sums[v]);
  }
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

  std::vector<Outlier> outliers;
  for (int32_t row = 0; dtype_ == DType::kInt8 && row < block.rows; ++row) {
    for (int64_t group = 0; group < groups_; ++group) {
      const Outliers& found = outliers_[(block.row + row) * groups_ + group];
      for (int i = 0; i < found.count; ++i)
        outliers.push_back({group * kGroup + found.positions[i], row, found.values[i]});
    }
  }
  if (outliers.empty()) return unit_.multiply(p);

  constexpr int kStrip = 4;  // panels, which the outliers then find in cache
  for (int64_t left = p.panels; left > 0; left -= kStrip) {
    p.panels = std::min<int64_t>(kStrip, left);
    p.continues = left > kStrip;
    unit_.multiply(p);
    with_constant<kStrip>(p.panels, [&](auto panels) { add_outliers<panels.value>(outliers, p); });
    p.b += kStrip * p.panel_bytes;
    p.c += kStrip * kPanel;
  }
}

}  // namespace pf::cpu::PF_TARGET
