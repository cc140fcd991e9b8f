// Sending checked arguments to the kernel for the tensors' device.
#pragma once

#include "bindings/tensors.h"

namespace pf::bindings {

template <class Args>
void run(const Call& call, const Args& args) {
  require(call.on_host(), "the tensors are on ", call.first().place(), ", for which this op has no kernel");
  try {
    cpu::run(&args);
  } catch (const std::bad_alloc&) {
    PADDLE_THROW(common::errors::ResourceExhausted("there is no memory for the kernel's scratch space"));
  }
}

// Runs the call's only job, and returns its outputs.
template <class Args>
Tensors launch(Call& call, const Args& args) {
  run(call, args);
  return call.results();
}

}  // namespace pf::bindings
