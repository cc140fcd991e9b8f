#include "cpu/runtime/caps.h"

#include <atomic>
#include <stdexcept>

#include "cpu/runtime/features.h"

namespace pf::cpu {
namespace {

// A value of PADDLE_FUSION_CPU_ISA.
struct Cap {
  const char* name;
  FeatureSet allowed;
};

// A cap that names a bfloat16 unit leaves out kSlowBf16, and so forces that unit.
constexpr Cap kCaps[] = {
    {"baseline", 0},
    {"avx2", kAvx2Needs},
    {"avx512", kAvx512Needs | kAvx512Vnni | kAvx512Bf16 | kSlowBf16},
    {"avx_vnni", kAvx2Needs | kAvxVnni},
    {"avx512bw", kAvx512Needs},
    {"avx512_vnni", kAvx512Needs | kAvx512Vnni},
    {"avx512_bf16", kAvx512Needs | kAvx512Vnni | kAvx512Bf16},
    {"amx", kAvx512Needs | kAvx512Vnni | kAvx512Bf16 | kSlowBf16 | kAmx},
    {"dotprod", kDotprod},
    {"i8mm", kDotprod | kI8mm},
    {"bfmmla", kDotprod | kI8mm | kArmBf16},
};

constexpr FeatureSet kUncapped = ~FeatureSet{0};
std::atomic<FeatureSet> allowed_features{kUncapped};

FeatureSet features_allowed_by(const std::string& name) {
  if (name.empty()) return kUncapped;
  for (const Cap& cap : kCaps) {
    if (name == cap.name) return cap.allowed;
  }
  throw std::invalid_argument("no instruction set is named '" + name + "'");
}

}  // namespace

FeatureSet available_features() { return cpu_features & allowed_features.load(std::memory_order_relaxed); }

std::vector<std::string> known_isas() {
  std::vector<std::string> names;
  for (const Cap& cap : kCaps) names.push_back(cap.name);
  return names;
}

void cap_isa(const std::string& name) { allowed_features = features_allowed_by(name); }

}  // namespace pf::cpu
