// An operator called from Python: function(inputs, options, gradients=(), wanted=all) -> list of outputs.
// The three tuples fill the operator's tensors, its other fields and its `Gradient`s, each in order. The
// first `wanted` outputs are always made.
#pragma once

#include <list>
#include <vector>

#include "api/linear.h"
#include "api/record.h"
#include "bindings/python/launch.h"
#include "bindings/python/signature.h"
#include "bindings/python/strided.h"

namespace pf {
struct Decoder;
}

namespace pf::python {

inline constexpr char kDecoderName[] = "decoder";  // of the capsule that `bind_decoder` makes

class Call final : public Context {
 public:
  Call(PyObject* inputs, PyObject* options, PyObject* gradients, int64_t wanted,
       const Signature* signature = nullptr)
      : inputs_(inputs), options_(options), gradients_(gradients), wanted_(wanted), signature_(signature) {}

  Tensor next(As<Tensor>) { return tensor_from(inputs_.next()); }
  Gradient next(As<Gradient>) { return {tensor_from(gradients_.next())}; }
  InPlace next(As<InPlace>) {
    PyObject* const x = inputs_.next();
    const Tensor tensor = tensor_from(x);
    if (tensor) paddle_.note_write(x);
    return will_write(tensor);
  }
  std::vector<Tensor> next(As<std::vector<Tensor>>) { return tensors_from(inputs_.next()); }
  PackedWeight next(As<PackedWeight>) { return weight_from(inputs_.next()); }
  std::vector<PackedWeight> next(As<std::vector<PackedWeight>>) { return weights_from(inputs_.next()); }
  // Each is a (weights, biases), which is how `Projection` reads its own fields.
  std::vector<Projection> next(As<std::vector<Projection>>) {
    Items items(inputs_.next());
    std::vector<Projection> projections(items.size());
    for (Projection& projection : projections) {
      Items pair(items.next());
      projection.weights = weights_from(pair.next());
      projection.biases = tensors_from(pair.next());
    }
    return projections;
  }
  bool next(As<bool>) { return to_bool(options_.next()); }
  float next(As<float>) { return to_double(options_.next()); }
  int64_t next(As<int64_t>) { return to_integer(options_.next()); }
  int next(As<int>) { return to_int32(options_.next()); }
  WeightFormat next(As<WeightFormat>) { return static_cast<WeightFormat>(to_int32(options_.next())); }
  Compute next(As<Compute>) { return static_cast<Compute>(to_int32(options_.next())); }
  std::string_view next(As<std::string_view>) { return to_text(options_.next()); }
  std::vector<float> next(As<std::vector<float>>) {
    Items items(options_.next());
    std::vector<float> values(items.size());
    for (float& value : values) value = to_double(items.next());
    return values;
  }
  const Decoder* next(As<const Decoder*>) {
    PyObject* const capsule = options_.next();
    require(PyCapsule_IsValid(capsule, kDecoderName), "an option is no bound decoder");
    return static_cast<const Decoder*>(PyCapsule_GetPointer(capsule, kDecoderName));
  }

  bool all_read() const { return inputs_.done() && options_.done(); }
  Owned take_outputs() { return std::move(outputs_); }

  Tensor empty(const Shape& shape, DType dtype, Role role) override {
    Tensor tensor{this, {nullptr, dtype}, shape};
    if (role == Role::kOutput) {
      append(paddle_.empty(shape, dtype, signature_ ? signature_->find(shape) : nullptr, &tensor.array.data)
                 .get());
    } else if (!shape.is_empty()) {
      tensor.array.data = temporaries_.emplace_back(tensor.bytes()).data();
    }
    return tensor;
  }
  Tensor clone(const Tensor& x, Role role) override {
    const Tensor copy = empty(x.shape, x.array.dtype, role);
    copy_contiguously(x, copy.array);
    return copy;
  }
  Tensor zeros(const Shape& shape, DType dtype) override {
    const Tensor tensor = empty(shape, dtype, Role::kTemporary);
    if (tensor.array) std::memset(tensor.array.data, 0, tensor.bytes());
    return tensor;
  }
  void skip_output() override { append(Py_None); }
  bool wants_next_output() const override { return PyList_Size(outputs_.get()) < wanted_; }
  bool on_host() const override { return true; }
  void launch(Job job) override { python::launch(job); }

 private:
  static int to_int32(PyObject* x) {
    const int64_t value = to_integer(x);
    require(value == static_cast<int32_t>(value), "an option is ", value, "; expected one that fits int32");
    return value;
  }

  Tensor tensor_from(PyObject* x) const {
    if (x == Py_None) return {};
    if (const Tensor* known = signature_ ? signature_->find(x) : nullptr) return *known;
    require(paddle_.is_dense_tensor(x), "an input is not a dense tensor");
    require(!paddle_.device_of(x), "an input is not on the CPU");
    return paddle_.describe(x, true);
  }

  PackedWeight weight_from(PyObject* record) const {
    Items fields(record);
    return {static_cast<WeightFormat>(to_int32(fields.next())), tensor_from(fields.next()),
            tensor_from(fields.next()), to_integer(fields.next()), to_integer(fields.next())};
  }

  std::vector<Tensor> tensors_from(PyObject* list) const {
    if (list == Py_None) return {};
    Items items(list);
    std::vector<Tensor> tensors(items.size());
    for (Tensor& tensor : tensors) tensor = tensor_from(items.next());
    return tensors;
  }

  std::vector<PackedWeight> weights_from(PyObject* list) const {
    if (list == Py_None) return {};
    Items items(list);
    std::vector<PackedWeight> weights;
    weights.reserve(items.size());
    while (!items.done()) weights.push_back(weight_from(items.next()));
    return weights;
  }

  void append(PyObject* output) { checked(PyList_Append(outputs_.get(), output)); }

  const Framework& paddle_ = framework();
  Items inputs_, options_, gradients_;
  const int64_t wanted_;
  const Signature* const signature_;
  Owned outputs_ = own(PyList_New(0));
  std::list<cpu::Buffer> temporaries_;
};

using Runner = Owned (*)(Call&);

template <class Record>
Record read_whole(Call& call) {
  Record record = read_record<Record>(call);
  require(call.all_read(), "there are too many arguments");
  return record;
}

template <class Operator>
Owned run_operator(Call& call) {
  read_whole<Operator>(call).run(call);
  return call.take_outputs();
}

// An operator's Python function is bound to a capsule of its runner.
inline constexpr char kRunnerName[] = "runner";

inline Runner runner_in(PyObject* capsule) {
  void* const runner = PyCapsule_GetPointer(capsule, kRunnerName);
  if (!runner) throw PythonError{};
  return reinterpret_cast<Runner>(runner);
}

inline Runner runner_of(PyObject* function) { return runner_in(borrowed(PyCFunction_GetSelf(function))); }

inline PyObject* call_operator(PyObject* capsule, Arguments arguments, Py_ssize_t count) {
  return guarded([&] {
    require(2 <= count && count <= 4, "expected (inputs, options, gradients=(), wanted=all)");
    Call call(arguments[0], arguments[1], count > 2 ? arguments[2] : nullptr,
              count > 3 ? to_integer(arguments[3]) : INT64_MAX);
    return runner_in(capsule)(call);
  });
}

}  // namespace pf::python
