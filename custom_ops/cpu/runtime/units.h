// Which matrix unit serves.
#pragma once

#include "api/array.h"
#include "cpu/runtime/export.h"
#include "cpu/units/unit.h"

namespace pf::cpu {

// The quickest for kInt8 or kBFloat16 that the CPU and the cap allow. Null if none beats float32 here.
PF_EXPORT const Unit* unit_for(DType dtype);

}  // namespace pf::cpu
