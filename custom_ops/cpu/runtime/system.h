// All that the kernels ask of the operating system: Linux, macOS or Windows.
#pragma once

#include <cstddef>

namespace pf::cpu::os {

// Null if there is no memory. A large block is put on huge pages where the system takes that advice.
void* allocate(size_t bytes, size_t alignment);
void release(void* data);

// Hands the C library's free pages back, where it keeps them.
void trim_heap();

// Asks for AMX's registers to be saved for this process. Only Linux is asked, and it may refuse.
bool permit_tiles();

// An Arm CPU tells its features to the system alone.
struct ArmCpu {
  bool dotprod, i8mm, bf16, made_by_apple;
};
ArmCpu arm_cpu();

}  // namespace pf::cpu::os
