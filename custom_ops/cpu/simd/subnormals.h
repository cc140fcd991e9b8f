// The floating-point mode that flushes subnormal results.
#pragma once

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace pf::cpu::PF_TARGET {

// Within its scope, subnormal results become 0. Intel cores take over 100 cycles to make each.
struct FlushSubnormals {
#ifdef __SSE2__
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#else
  FlushSubnormals() {}
#endif
};

}  // namespace pf::cpu::PF_TARGET
