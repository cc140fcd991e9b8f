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
  kAmx = 1 << 10,  // tiles, with int8 and bfloat16
  kDotprod = 1 << 11,
  kI8mm = 1 << 12,
  kArmBf16 = 1 << 13,
  // Intel's vdpbf16ps and Apple's bfmmla do half the work of float32 in the same time. This goes by the maker
  // and not by a timing, so that results do not vary from run to run.
  kSlowBf16 = 1 << 14,
};

constexpr bool has_all(FeatureSet set, FeatureSet wanted) { return (set & wanted) == wanted; }

// What this CPU has and the operating system supports. Being constant, its tests move out of loops.
extern PF_HIDDEN const FeatureSet cpu_features;

// Asks the operating system to save AMX's registers for this process. It may refuse.
bool request_tile_state();

}  // namespace pf::cpu
