// Choosing the target that serves: the best one whose needs the CPU meets, within the user's cap.
#include <atomic>
#include <stdexcept>

#include "cpu/runtime/feature_set.h"
#include "cpu/runtime/features.h"
#include "cpu/runtime/run.h"

namespace pf::cpu {

namespace baseline {
void run(Job job);
}
namespace avx2 {
void run(Job job);
}
namespace avx512 {
void run(Job job);
}

namespace {

constexpr FeatureSet kAvx2Needs = kAvx2 | kFma | kF16c;
constexpr FeatureSet kAvx512Needs = kAvx2Needs | kAvx512F | kAvx512Bw | kAvx512Dq | kAvx512Vl;

// One build of the kernels. It needs every feature that CMakeLists.txt lets its compiler use.
struct Target {
  const char* name;
  FeatureSet needs;
  void (*run)(Job);
};

// Lowest first.
constexpr Target kTargets[] = {
    {"baseline", 0, baseline::run},
#ifdef PF_HAS_AVX2
    {"avx2", kAvx2Needs, avx2::run},
#endif
#ifdef PF_HAS_AVX512
    {"avx512", kAvx512Needs, avx512::run},
#endif
};

// A value of PADDLE_FUSION_CPU_ISA.
struct Cap {
  const char* name;
  FeatureSet allowed;
};

constexpr Cap kCaps[] = {
    {"baseline", 0},
    {"avx2", kAvx2Needs | kAvxVnni},
    {"avx512", kAvx512Needs | kAvxVnni | kAvx512Vnni | kAvx512Bf16},
};

constexpr FeatureSet kUncapped = ~FeatureSet{0};
std::atomic<FeatureSet> allowed_features{kUncapped};

const Target& serving_target() {
  const FeatureSet available = cpu_features & allowed_features.load(std::memory_order_relaxed);
  const Target* best = &kTargets[0];
  for (const Target& target : kTargets) {
    if (has_all(available, target.needs)) best = &target;
  }
  return *best;
}

FeatureSet features_allowed_by(const std::string& name) {
  if (name.empty()) return kUncapped;
  for (const Cap& cap : kCaps) {
    if (name == cap.name) return cap.allowed;
  }
  throw std::invalid_argument("no instruction set is named '" + name + "'");
}

}  // namespace

void run(Job job) { serving_target().run(job); }

std::vector<std::string> known_isas() {
  std::vector<std::string> names;
  for (const Cap& cap : kCaps) names.push_back(cap.name);
  return names;
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Target& target : kTargets) {
    if (has_all(cpu_features, target.needs)) names.push_back(target.name);
  }
  return names;
}

std::string isa() { return serving_target().name; }

void cap_isa(const std::string& name) { allowed_features = features_allowed_by(name); }

}  // namespace pf::cpu
