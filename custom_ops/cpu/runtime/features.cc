// Detecting the CPU's features.
#include "cpu/runtime/features.h"

#include "cpu/runtime/feature_set.h"
#include "cpu/runtime/system.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace pf::cpu {
namespace {

struct Detected {
  Feature feature;
  const char* name;
  bool usable;
};

#ifdef __x86_64__

struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // they stay 0 for a leaf that the CPU lacks

  Cpuid(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool bit(unsigned word, int position) { return (word >> position & 1) != 0; }

// XCR0: the registers that the operating system saves when it switches threads.
unsigned saved_registers() {
  const bool has_xgetbv = bit(Cpuid(1, 0).ecx, 27);
  if (!has_xgetbv) return 0;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

std::vector<Detected> detect() {
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6, kTileState = 0x60000;
  const Cpuid leaf1(1, 0), leaf7(7, 0), leaf7_1(7, 1);
  const unsigned saved = saved_registers();
  const bool avx = has_all(saved, kYmmState) && bit(leaf1.ecx, 28);
  const bool avx512 = avx && has_all(saved, kZmmState) && bit(leaf7.ebx, 16);
  const unsigned leaf7_1_eax = leaf7.eax >= 1 ? leaf7_1.eax : 0;
  const bool avx512_bf16 = avx512 && bit(leaf7_1_eax, 5);
  const bool amx =
      has_all(saved, kTileState) && bit(leaf7.edx, 22) && bit(leaf7.edx, 24) && bit(leaf7.edx, 25);
  return {
      {kAvx2, "avx2", avx && bit(leaf7.ebx, 5)},
      {kFma, "fma", avx && bit(leaf1.ecx, 12)},
      {kF16c, "f16c", avx && bit(leaf1.ecx, 29)},
      {kAvxVnni, "avx_vnni", avx && bit(leaf7_1_eax, 4)},
      {kAvx512F, "avx512f", avx512},
      {kAvx512Bw, "avx512bw", avx512 && bit(leaf7.ebx, 30)},
      {kAvx512Dq, "avx512dq", avx512 && bit(leaf7.ebx, 17)},
      {kAvx512Vl, "avx512vl", avx512 && bit(leaf7.ebx, 31)},
      {kAvx512Vnni, "avx512_vnni", avx512 && bit(leaf7.ecx, 11)},
      {kAvx512Bf16, "avx512_bf16", avx512_bf16},
      {kAmx, "amx", amx},
      {kSlowBf16, "slow_bf16", avx512_bf16 && Cpuid(0, 0).ebx == signature_INTEL_ebx},
  };
}

#else

std::vector<Detected> detect() {
  const os::ArmCpu cpu = os::arm_cpu();
  return {
      {kDotprod, "asimddp", cpu.dotprod},
      {kI8mm, "i8mm", cpu.i8mm},
      {kArmBf16, "bf16", cpu.bf16},
      {kSlowBf16, "slow_bf16", cpu.bf16 && cpu.made_by_apple},
  };
}

#endif

FeatureSet usable_features() {
  FeatureSet features = 0;
  for (const Detected& detected : detect()) {
    if (detected.usable) features |= detected.feature;
  }
  return features;
}

}  // namespace

const FeatureSet cpu_features = usable_features();

bool request_tile_state() { return os::permit_tiles(); }

std::vector<std::string> feature_names() {
  std::vector<std::string> names;
  for (const Detected& detected : detect()) {
    if (detected.usable) names.push_back(detected.name);
  }
  return names;
}

}  // namespace pf::cpu
