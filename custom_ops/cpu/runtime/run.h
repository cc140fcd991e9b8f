// Running a kernel.
#pragma once

#include "api/kernels.h"
#include "cpu/runtime/export.h"

namespace pf::cpu {

// Runs the job on the best target that the CPU and the cap allow. Throws std::bad_alloc if scratch memory
// runs out.
PF_EXPORT void run(Job job);

}  // namespace pf::cpu
