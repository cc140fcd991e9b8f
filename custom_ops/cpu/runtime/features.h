// What this CPU can do, and which instruction set serves.
#pragma once

#include <string>
#include <vector>

#include "cpu/runtime/export.h"

namespace pf::cpu {

// The names that cap_isa takes. They are the same on every platform.
PF_EXPORT std::vector<std::string> known_isas();

// The targets that were built and can run here, lowest first.
PF_EXPORT std::vector<std::string> supported_isas();

// The one that serves.
PF_EXPORT std::string isa();

// Keeps the kernels to the features that `name` stands for, which the CPU need not have; "" lifts the cap.
// Throws std::invalid_argument for an unknown name.
PF_EXPORT void cap_isa(const std::string& name);

// The features that this CPU has, whatever the cap, as Linux spells them.
PF_EXPORT std::vector<std::string> feature_names();

}  // namespace pf::cpu
