#include "cpu/runtime/units.h"

#include <atomic>

#include "cpu/runtime/caps.h"
#include "cpu/runtime/self_test.h"

namespace pf::cpu {
namespace {

enum class Verdict { kUntried, kWorks, kFails };

struct Candidate {
  const Unit* unit;
  DType dtype;
  FeatureSet needs;
  FeatureSet slower_with = 0;  // with any of these, float32 is quicker
  std::atomic<Verdict> verdict{Verdict::kUntried};
};

// Quickest first. Each needs every feature that CMakeLists.txt lets its compiler use.
Candidate candidates[] = {
#ifdef PF_HAS_UNIT_AMX
    {&kAmxInt8, DType::kInt8, kAvx512Needs | kAmx},
    {&kAmxBFloat16, DType::kBFloat16, kAvx512Needs | kAmx},
#endif
#ifdef PF_HAS_UNIT_AVX512_VNNI
    {&kAvx512VnniInt8, DType::kInt8, kAvx512Needs | kAvx512Vnni},
#endif
#ifdef PF_HAS_UNIT_AVX512_BF16
    {&kAvx512BFloat16, DType::kBFloat16, kAvx512Needs | kAvx512Bf16, kSlowBf16},
#endif
#ifdef PF_HAS_UNIT_AVX_VNNI
    {&kAvxVnniInt8, DType::kInt8, kAvx2Needs | kAvxVnni},
#endif
#ifdef PF_HAS_UNIT_AVX2
    {&kAvx2Int8, DType::kInt8, kAvx2Needs, kAvx512F},
#endif
#ifdef PF_HAS_UNIT_I8MM
    {&kI8mmInt8, DType::kInt8, kI8mm},
#endif
#ifdef PF_HAS_UNIT_DOTPROD
    {&kDotprodInt8, DType::kInt8, kDotprod},
#endif
#ifdef PF_HAS_UNIT_BFMMLA
    {&kBfmmlaBFloat16, DType::kBFloat16, kArmBf16, kSlowBf16},
#endif
    {nullptr, DType::kOther, 0},
};

// Two threads may both run the trial; they agree.
bool works(Candidate& candidate) {
  if (candidate.verdict == Verdict::kUntried) {
    const bool permitted = !has_all(candidate.needs, kAmx) || request_tile_state();
    const bool passes = permitted && passes_self_test(*candidate.unit, candidate.dtype == DType::kInt8);
    candidate.verdict = passes ? Verdict::kWorks : Verdict::kFails;
  }
  return candidate.verdict == Verdict::kWorks;
}

}  // namespace

const Unit* unit_for(DType dtype) {
  const FeatureSet available = available_features();
  for (Candidate& candidate : candidates) {
    const bool suits = candidate.dtype == dtype && has_all(available, candidate.needs);
    if (suits && !(available & candidate.slower_with) && works(candidate)) return candidate.unit;
  }
  return nullptr;
}

}  // namespace pf::cpu
