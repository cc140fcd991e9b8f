// Choosing the target that serves: the best one whose needs the CPU meets, within the user's cap.
#include "cpu/runtime/caps.h"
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

const Target& serving_target() {
  const FeatureSet available = available_features();
  const Target* best = &kTargets[0];
  for (const Target& target : kTargets) {
    if (has_all(available, target.needs)) best = &target;
  }
  return *best;
}

}  // namespace

void run(Job job) { serving_target().run(job); }

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Target& target : kTargets) {
    if (has_all(cpu_features, target.needs)) names.push_back(target.name);
  }
  return names;
}

std::string isa() { return serving_target().name; }

}  // namespace pf::cpu
