// A unit's trial before its first use. Some have run only under emulation, or over stand-ins.
#pragma once

#include "cpu/units/unit.h"

namespace pf::cpu {

// Whether one small product, whose every sum is exact, comes out right.
bool passes_self_test(const Unit& unit, bool int8);

}  // namespace pf::cpu
