// This target's kernels. Each is defined in the file that has the stem of its api/ header.
#pragma once

#include "api/kernels.h"

namespace pf::cpu::PF_TARGET {

#define PF_DECLARE(name, Args) void name(const Args& args);
PF_KERNELS(PF_DECLARE)
#undef PF_DECLARE

}  // namespace pf::cpu::PF_TARGET
