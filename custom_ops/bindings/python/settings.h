// The module's functions that are no operators.
#pragma once

#include <string>
#include <vector>

#include "api/weight.h"
#include "bindings/python/tensors.h"
#include "cpu/runtime/features.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/units.h"

namespace pf::python {

inline PyObject* only_argument(Arguments arguments, Py_ssize_t count) {
  require(count == 1, "expected one argument");
  return arguments[0];
}

template <std::vector<std::string> (*kNames)()>
Owned list_names(Arguments, Py_ssize_t) {
  Owned list = own(PyList_New(0));
  for (const std::string& name : kNames())
    checked(PyList_Append(list.get(), own(PyUnicode_FromString(name.c_str())).get()));
  return list;
}

inline Owned use_framework(Arguments arguments, Py_ssize_t count) {
  the_framework = new Framework(only_argument(arguments, count));
  return none();
}

// use_openmp(address of GOMP_parallel, address of omp_get_max_threads)
inline Owned use_openmp(Arguments arguments, Py_ssize_t count) {
  require(count == 2, "expected two addresses");
  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  cpu::use_openmp(reinterpret_cast<Parallel>(to_integer(arguments[0])),
                  reinterpret_cast<int (*)()>(to_integer(arguments[1])));
  return none();
}

inline Owned use_own_threads(Arguments arguments, Py_ssize_t count) {
  cpu::use_own_threads(to_integer(only_argument(arguments, count)));
  return none();
}

inline Owned num_threads(Arguments, Py_ssize_t) { return own(PyLong_FromLong(cpu::num_threads())); }

inline Owned set_num_threads(Arguments arguments, Py_ssize_t count) {
  cpu::set_num_threads(to_integer(only_argument(arguments, count)));
  return none();
}

inline Owned isa(Arguments, Py_ssize_t) { return own(PyUnicode_FromString(cpu::isa().c_str())); }

inline Owned cap_isa(Arguments arguments, Py_ssize_t count) {
  cpu::cap_isa(std::string(to_text(only_argument(arguments, count))));
  return none();
}

inline Owned release_free_memory(Arguments, Py_ssize_t) {
  cpu::release_free_memory();
  return none();
}

// weight_format(weight_dtype, for_unit) -> the id of the format in which to pack. It is in words only if
// `for_unit` and there is one.
inline Owned weight_format(Arguments arguments, Py_ssize_t count) {
  require(count == 2, "expected two arguments");
  const std::string_view weight_dtype = to_text(arguments[0]);
  const bool for_unit = to_bool(arguments[1]);
  for (const PackedFormat& format : kPackedFormats) {
    const bool in_words = for_unit && cpu::unit_for(format.dtype);
    if (format.weight_dtype == weight_dtype && is_in_words(format.id) == in_words)
      return own(PyLong_FromLong(static_cast<int>(format.id)));
  }
  refuse("no format holds ", weight_dtype);
}

// The name of the unit that serves, or None.
template <DType kDType>
Owned unit_name(Arguments, Py_ssize_t) {
  const cpu::Unit* const unit = cpu::unit_for(kDType);
  return unit ? own(PyUnicode_FromString(unit->name)) : none();
}

}  // namespace pf::python
