// Running a kernel with the GIL released, and still answering Ctrl-C.
#pragma once

#include "bindings/python/tensors.h"
#include "cpu/runtime/interruption.h"
#include "cpu/runtime/run.h"

namespace pf::python {

// Runs the handlers of pending signals. True if one raised.
inline bool signal_raised(void* thread_state) {
  PyEval_RestoreThread(static_cast<PyThreadState*>(thread_state));
  const bool raised = PyErr_CheckSignals() != 0;
  PyEval_SaveThread();
  return raised;
}

inline void launch(Job job) {
  const bool hears_signals = framework().is_main_thread();
  const WithoutGil released;
  const cpu::Interruption interruption(hears_signals ? signal_raised : nullptr, released.state);
  try {
    cpu::run(job);
  } catch (...) {
    if (interruption.happened()) throw PythonError{};
    throw;
  }
}

}  // namespace pf::python
