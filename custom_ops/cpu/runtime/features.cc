// Detecting the CPU's features.
#include "cpu/runtime/features.h"

#include "cpu/runtime/feature_set.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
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

#elif defined(__aarch64__) && defined(__linux__)

bool made_by_apple() {
  constexpr unsigned long kReadsCpuid = 1 << 11, kApple = 0x61;
  unsigned long id = 0;
  if (getauxval(AT_HWCAP) & kReadsCpuid) asm volatile("mrs %0, midr_el1" : "=r"(id));
  return (id >> 24 & 0xff) == kApple;
}

std::vector<Detected> detect() {
  const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  const bool bf16 = second >> 14 & 1;
  return {
      {kDotprod, "asimddp", bool(first >> 20 & 1)},
      {kI8mm, "i8mm", bool(second >> 13 & 1)},
      {kArmBf16, "bf16", bf16},
      {kSlowBf16, "slow_bf16", bf16 && made_by_apple()},
  };
}

#else

std::vector<Detected> detect() { return {}; }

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

bool request_tile_state() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<std::string> feature_names() {
  std::vector<std::string> names;
  for (const Detected& detected : detect()) {
    if (detected.usable) names.push_back(detected.name);
  }
  return names;
}

}  // namespace pf::cpu
