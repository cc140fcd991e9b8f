#include "cpu/runtime/system.h"

#include <cstdint>
#include <cstdlib>

#if defined(_WIN32) || defined(__GLIBC__)
#include <malloc.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace pf::cpu::os {

#ifdef _WIN32

void* allocate(size_t bytes, size_t alignment) { return _aligned_malloc(bytes, alignment); }
void release(void* data) { _aligned_free(data); }

#else

void* allocate(size_t bytes, size_t alignment) {
  void* data;
  if (posix_memalign(&data, alignment, bytes)) return nullptr;
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  return data;
}
void release(void* data) { std::free(data); }

#endif

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

bool permit_tiles() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

ArmCpu arm_cpu() {
#if defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kReadsCpuid = 1 << 11, kApple = 0x61;
  const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  unsigned long id = 0;
  if (first & kReadsCpuid) asm volatile("mrs %0, midr_el1" : "=r"(id));
  return {bool(first >> 20 & 1), bool(second >> 13 & 1), bool(second >> 14 & 1), (id >> 24 & 0xff) == kApple};
#elif defined(__aarch64__) && defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  return {has("hw.optional.arm.FEAT_DotProd"), has("hw.optional.arm.FEAT_I8MM"),
          has("hw.optional.arm.FEAT_BF16"), true};
#else
  return {};
#endif
}

}  // namespace pf::cpu::os
