// Inlining and unrolling, which decide whether a tile stays in registers.
#pragma once

#define PF_INLINE inline __attribute__((always_inline))
#define PF_NOINLINE __attribute__((noinline))
#define PF_LAMBDA __attribute__((always_inline))
#define PF_UNROLL _Pragma("GCC unroll 32")
#define PF_UNROLL_TWICE _Pragma("GCC unroll 2")
