// Takes the place of custom_ops/cpu/runtime/features.cc: a CPU with every x86 unit, and no wider target.
// STAND_IN_AMX=denied or =faulty spoils that unit.
#include "cpu/runtime/features.h"

#include <immintrin.h>

#include <string>

#include "cpu/runtime/caps.h"

namespace pf::cpu {

const FeatureSet cpu_features = kAvx512Needs | kAvxVnni | kAvx512Vnni | kAvx512Bf16 | kAmx;

std::vector<std::string> feature_names() { return {}; }

bool request_tile_state() {
  const char* const variable = std::getenv("STAND_IN_AMX");
  const std::string state = variable ? variable : "";
  stand_in::tiles_miscount = state == "faulty";
  return stand_in::tiles_permitted = state != "denied";
}

}  // namespace pf::cpu
