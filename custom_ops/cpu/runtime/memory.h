// Memory for outputs and scratch. Both are kept for reuse: faulting fresh pages in takes several times as
// long as a streaming kernel, and the C library hands large freed blocks back to the system.
#pragma once

#include <cstdint>

#include "cpu/runtime/export.h"

namespace pf::cpu {

// An output's uninitialised bytes, on a cache line. Throws std::bad_alloc.
class PF_EXPORT Buffer {
 public:
  explicit Buffer(int64_t bytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  void* data() const { return data_; }

 private:
  void* data_;
  int64_t bytes_;
};

// Uninitialised floats on a cache line, from a per-thread stack. Throws std::bad_alloc.
class Scratch {
 public:
  explicit Scratch(int64_t floats);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  float* data() const { return data_; }
  operator float*() const { return data_; }

 private:
  float* data_;
};

// Frees the idle outputs and the calling thread's idle scratch, then hands the C library's free pages back
// to the system.
PF_EXPORT void release_free_memory();

}  // namespace pf::cpu
