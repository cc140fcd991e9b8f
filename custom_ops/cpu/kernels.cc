// Every CPU kernel. This file is compiled once per instruction set, with PF_ISA naming its namespace.
#include "cpu/activation.h"
#include "cpu/attention.h"
#include "cpu/attention_grad.h"
#include "cpu/cross_entropy.h"
#include "cpu/linear.h"
#include "cpu/norm.h"
#include "cpu/penalty.h"
#include "cpu/rope.h"
#include "cpu/softmax.h"

namespace pf::cpu::PF_ISA {

void run(Job job) {
  std::visit([](const auto* args) { run(*args); }, job);
}

}  // namespace pf::cpu::PF_ISA
