// Binds a decoder's weights and cache once, for `decoder_step`.
#pragma once

#include "api/decoder.h"
#include "bindings/python/call.h"

namespace pf::python {

// The decoder, and the owners of all that it points to.
class BoundDecoder {
 public:
  BoundDecoder(PyObject* ends, PyObject* layers)
      : ends_(Py_NewRef(ends)), layers_(Py_NewRef(layers)), decoder_(read_ends()) {
    for (Items each(layers); !each.done();) {
      Items parts(each.next());
      add<DecoderLayer>(parts.next());
      while (!parts.done()) add<DecoderMixture>(parts.next());
    }
  }

  const Decoder& decoder() const { return decoder_; }

 private:
  Call& call_for(PyObject* inputs_and_options) {
    Items pair(inputs_and_options);
    PyObject *const inputs = pair.next(), *const options = pair.next();
    return calls_.emplace_back(inputs, options, nullptr, 0);
  }

  template <class Part>
  void add(PyObject* inputs_and_options) {
    Call& call = call_for(inputs_and_options);
    decoder_.add(call, read_whole<Part>(call));
  }

  Decoder read_ends() {
    Call& call = call_for(ends_.get());
    return Decoder(call, read_whole<DecoderEnds>(call));
  }

  const Owned ends_, layers_;
  std::list<Call> calls_;  // they hold the copies of strided tensors
  Decoder decoder_;
};

// bind_decoder(ends, layers) -> a capsule. A layer is its `DecoderLayer` and then its mixtures. Those and
// `ends` are the (inputs, options) of their struct. Nothing may replace the memory of those tensors while the
// capsule lives.
inline Owned bind_decoder(Arguments given, Py_ssize_t count) {
  require(count == 2, "expected (ends, layers)");
  auto bound = std::make_unique<BoundDecoder>(given[0], given[1]);
  const auto release = [](PyObject* capsule) {
    delete static_cast<BoundDecoder*>(PyCapsule_GetContext(capsule));
  };
  Owned capsule = own(PyCapsule_New(const_cast<Decoder*>(&bound->decoder()), kDecoderName, release));
  PyCapsule_SetContext(capsule.get(), bound.release());
  return capsule;
}

}  // namespace pf::python
