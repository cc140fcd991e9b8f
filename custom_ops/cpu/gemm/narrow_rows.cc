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

// Lists the inputs above `limit`, and copies the group with zeros in their places. Returns the largest
// magnitude that is left.
float set_apart(const float* x, float limit, Outliers& outliers, float* rest) {
  Vec largest = {};
  uint64_t found[kGroup / 64] = {};
  PF_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Ints is_outlier = abs(load(x + i)) > limit;
    const Vec kept = is_outlier ? Vec{} : load(x + i);
    store(rest + i, kept);
    largest = max(abs(kept), largest);
    found[i / 64] |= uint64_t{lane_mask(is_outlier)} << i % 64;
  }
  for (int word = 0; word < kGroup / 64; ++word) {
    for (uint64_t bits = found[word]; bits; bits &= bits - 1) {
      const int position = 64 * word + __builtin_ctzll(bits);
      outliers.positions[outliers.count] = position;
      outliers.values[outliers.count++] = x[position];
    }
  }
  return max_of(largest);
}

// The level to give a group's largest magnitude, so that no four of Unit::sums_in_16_bits passes its bound.
// It is a whole number, so that equal inputs lose nothing.
float top_level_in_16_bits(const float* x, float largest) {
  using Eight = float __attribute__((vector_size(32)));
  const auto larger = [](Eight a, Eight b) PF_LAMBDA { return a > b ? a : b; };
  const auto four_sums = [](Eight y) PF_LAMBDA {
    y += __builtin_shufflevector(y, y, 1, 0, 3, 2, 5, 4, 7, 6);
    return y + __builtin_shufflevector(y, y, 4, 5, 6, 7, 0, 1, 2, 3);
  };
  const float inverse = 1 / largest;
  Eight highest = {};
  PF_UNROLL for (int i = 0; i < kGroup; i += 8) {
    const Eight y = read<Eight>(x + i) * inverse;
    highest = larger(larger(four_sums(larger(y, Eight{})), four_sums(larger(-y, Eight{}))), highest);
  }
  // Rounding adds up to 2 to a four.
  return std::floor((kMaxFourSum - 2) / std::max(highest[0], highest[2]));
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

GroupScale quantize_group(const Unit& unit, const float* x, int64_t count, int8_t* to, Outliers* outliers) {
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
  const int ratio = unit.sums_in_16_bits ? kOutlierRatioIn16Bits : kOutlierRatio;
  const float limit = half_mean * (2 * kMargin * ratio * kGroup / count);
  float rest[kGroup];
  if (outliers && largest > limit && limit > kTiny) {
    largest = set_apart(x, limit, *outliers, rest);
    x = rest;
  }

  const bool is_zero = !(largest > 0x1p-120f);
  const float top = unit.sums_in_16_bits && !is_zero ? top_level_in_16_bits(x, largest) : 127;
  const float inverse = is_zero ? 0 : top / largest;
  Ints sum = {};
  PF_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Ints rounded = round_to_ints(load(x + i) * inverse);
    store_bytes(to + i, rounded);
    sum += rounded;
  }
  return {largest / top, -128 * static_cast<int32_t>(sum_of(__builtin_convertvector(sum, Vec)))};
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
      scales_[group] = quantize_group(unit_, x, present, reinterpret_cast<int8_t*>(to), outliers_ + group);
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
