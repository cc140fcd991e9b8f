// A product's left operand in a matrix unit's dtype, and its product with a weight in words.
#pragma once

#include "cpu/gemm/format.h"
#include "cpu/runtime/memory.h"
#include "cpu/units/unit.h"

namespace pf::cpu::PF_TARGET {

// An int8 group's inputs that are over this many times its mean magnitude. They would set its scale, so they
// stay in float32. Vision towers and decoders have a few such channels, a hundred times larger than the rest.
// A unit that sums in 16 bits has a coarser scale, and makes up for it by setting more apart.
constexpr int kOutlierRatio = 16, kOutlierRatioIn16Bits = 8;

struct Outliers {
  static constexpr int kMax =
      kGroup / kOutlierRatioIn16Bits - 1;  // more cannot all be that far above the mean

  uint8_t count, positions[kMax];
  float values[kMax];
};

// Rounds kGroup floats, of which those from `count` on are 0, to int8. Without `outliers`, none is set apart.
GroupScale quantize_group(const Unit& unit, const float* x, int64_t count, int8_t* to, Outliers* outliers);

class NarrowRows {
 public:
  // [M, K] in kInt8 or kBFloat16, for `unit`.
  NarrowRows(const Unit& unit, DType dtype, int64_t M, int64_t K);

  // Rounds `count` floats into a row. They start a group, and end one or the row.
  void store(int64_t row, int64_t column, const float* values, int64_t count);

  // One block of A B, before B's column scales, into float32 rows that are padded to whole panels.
  void multiply(const Matrix& B, const Block& block, float* C, int64_t c_stride) const;

  const Unit& unit() const { return unit_; }
  int64_t row_bytes() const { return stride_; }

 private:
  const Unit& unit_;
  const DType dtype_;
  const int64_t K_, groups_, stride_;
  const Buffer memory_;
  char* const elements_;
  GroupScale* const scales_;  // [M][groups], as are the outliers
  Outliers* const outliers_;
};

}  // namespace pf::cpu::PF_TARGET
