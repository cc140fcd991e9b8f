// The features that kernels may use: the CPU's, within the user's cap.
#pragma once

#include "cpu/runtime/feature_set.h"

namespace pf::cpu {

constexpr FeatureSet kAvx2Needs = kAvx2 | kFma | kF16c;
constexpr FeatureSet kAvx512Needs = kAvx2Needs | kAvx512F | kAvx512Bw | kAvx512Dq | kAvx512Vl;

FeatureSet available_features();

}  // namespace pf::cpu
