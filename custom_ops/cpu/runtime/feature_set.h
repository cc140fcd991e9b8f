// CPU features, as a bit set.
#pragma once

#include <cstdint>

#include "cpu/runtime/export.h"

namespace pf::cpu {

using FeatureSet = uint64_t;

// A new feature takes a bit here and a line in features.cc.
enum Feature : FeatureSet {
  kAvx2 = 1 << 0,
  kFma = 1 << 1,
  kF16c = 1 << 2,
  kAvxVnni = 1 << 3,
  kAvx512F = 1 << 4,
  kAvx512Bw = 1 << 5,
  kAvx512Dq = 1 << 6,
  kAvx512Vl = 1 << 7,
  kAvx512Vnni = 1 << 8,
  kAvx512Bf16 = 1 << 9,
};

constexpr bool has_all(FeatureSet set, FeatureSet wanted) { return (set & wanted) == wanted; }

// What this CPU has and the operating system supports. Being constant, its tests move out of loops.
extern PF_HIDDEN const FeatureSet cpu_features;

}  // namespace pf::cpu
