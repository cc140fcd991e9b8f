// A target's entry point. This file, ops/ and gemm/ are compiled once per target, with PF_TARGET naming
// its namespace. None of them may have a static initialiser: it would run on every CPU.
#include "cpu/ops/kernels.h"

namespace pf::cpu::PF_TARGET {
namespace {

struct Launcher {
  void operator()(std::monostate) const {}
#define PF_LAUNCH(name, Args) \
  void operator()(const Args* args) const { name(*args); }
  PF_KERNELS(PF_LAUNCH)
#undef PF_LAUNCH
};

}  // namespace

void run(Job job) { std::visit(Launcher{}, job); }

}  // namespace pf::cpu::PF_TARGET
