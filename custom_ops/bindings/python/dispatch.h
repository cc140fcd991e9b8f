// The hot path of `Operator.run` in paddle_fusion/core/dispatch.py: a call whose signature has been decided.
#pragma once

#include "bindings/python/call.h"

namespace pf::python {

// Runs a `DirectCall` of paddle_fusion/core/kernel.py on the tensors that `signature` has already read.
inline Owned run_directly(PyObject* direct_call, PyObject* arguments, const Signature& signature) {
  Items fields(direct_call);
  const Runner run = runner_of(fields.next());
  Items positions(fields.next());
  PyObject* const options = fields.next();
  const int64_t wanted = to_integer(fields.next());
  const bool returns_tuple = to_bool(fields.next());

  const Owned inputs = own(PyTuple_New(positions.size()));
  for (Py_ssize_t i = 0; !positions.done(); ++i) {
    PyObject* const position = positions.next();
    PyObject* const input =
        position == Py_None ? Py_None : borrowed(PyTuple_GetItem(arguments, to_integer(position)));
    PyTuple_SetItem(inputs.get(), i, Py_NewRef(input));
  }
  Call call(inputs.get(), options, nullptr, wanted, &signature);
  const Owned outputs = run(call);
  return own(returns_tuple ? PyList_AsTuple(outputs.get()) : PySequence_GetItem(outputs.get(), 0));
}

// run_decided(operator, arguments, decisions, forced backend, observers) -> the result, or None if
// `decisions` has none for the signature
inline Owned run_decided(Arguments given, Py_ssize_t count) {
  require(count == 5, "expected five arguments");
  PyObject *const operator_class = given[0], *const arguments = given[1], *const decisions = given[2];
  Signature signature;
  const Owned key = signature.of(given[3], arguments);
  PyObject* const found = PyDict_GetItem(decisions, key.get());
  if (!found) return none();

  const Owned decision(Py_NewRef(found));  // another thread may empty the cache
  Items fields(found);
  PyObject *const function = fields.next(), *const explanation = fields.next(),
                  *const direct_call = fields.next();
  for (Items observers(given[4]); explanation != Py_None && !observers.done();)
    call(observers.next(), explanation);
  if (direct_call != Py_None) return run_directly(direct_call, arguments, signature);
  return call(function, own(PyObject_Call(operator_class, arguments, nullptr)).get());
}

// signature(forced backend, arguments) -> bytes, or None if the Python form must serve
inline Owned signature_of(Arguments given, Py_ssize_t count) {
  require(count == 2, "expected two arguments");
  return Signature().of(given[0], given[1]);
}

}  // namespace pf::python
