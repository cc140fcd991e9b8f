// An operator called as a Paddle custom op. Its inputs fill the operator's tensors, and its attributes the
// other fields, each in order.
#pragma once

#include <deque>

#include "api/context.h"
#include "api/record.h"
#include "bindings/paddle/gpu.h"
#include "bindings/paddle/tensors.h"
#include "cpu/runtime/run.h"
#include "paddle/common/enforce.h"

namespace pf::custom_op {

class Call final : public Context {
 public:
  explicit Call(paddle::CustomOpKernelContext& op) : op_(op) {}

  Tensor next(As<Tensor>) { return input_at(op_.InputRangeAt(inputs_read_++).first); }
  Gradient next(As<Gradient>) { return {next(As<Tensor>{})}; }
  InPlace next(As<InPlace>) { return will_write(next(As<Tensor>{})); }
  std::vector<Tensor> next(As<std::vector<Tensor>>) {
    const auto [begin, end] = op_.InputRangeAt(inputs_read_++);
    std::vector<Tensor> tensors;
    for (size_t i = begin; i < end; ++i) tensors.push_back(input_at(i));
    return tensors;
  }
  bool next(As<bool>) { return attribute<bool>(); }
  float next(As<float>) { return attribute<float>(); }
  int next(As<int>) { return attribute<int>(); }
  int64_t next(As<int64_t>) { return attribute<int64_t>(); }
  std::vector<int64_t> next(As<std::vector<int64_t>>) { return attribute<std::vector<int64_t>>(); }
  Compute next(As<Compute>) { return Compute::kFloat32; }  // the released signatures have no such attribute
  std::string_view next(As<std::string_view>) { return attribute<std::string>(); }

  std::vector<paddle::Tensor> outputs() const { return {outputs_.begin(), outputs_.end()}; }

  Tensor empty(const Shape& shape, DType dtype, Role role) override {
    const bool pooled = shape.elements() && on_host();
    return keep(pooled ? on_buffer(shape, dtype) : paddle::empty(to_paddle(shape), to_paddle(dtype), place()),
                role);
  }
  Tensor clone(const Tensor& x, Role role) override {
    return keep(paddle::experimental::assign(*static_cast<const paddle::Tensor*>(x.handle)), role);
  }
  Tensor zeros(const Shape& shape, DType dtype) override {
    return keep(paddle::full(to_paddle(shape), 0, to_paddle(dtype), place()), Role::kTemporary);
  }
  void skip_output() override { outputs_.emplace_back(); }
  bool on_host() const override { return place().GetType() == phi::AllocationType::CPU; }
  void launch(Job job) override {
    if (gpu_runner && place().GetType() == phi::AllocationType::GPU) return gpu_runner(*first_, job);
    require(on_host(), "the tensors are on ", place(), ", for which this op has no kernel");
    cpu::run(job);
  }

 private:
  // Every tensor that a call reads or makes is on the place of the first that has memory.
  const paddle::Place& place() const {
    require(first_, "no input holds any data");
    return dense(*first_).Holder()->place();
  }

  Tensor input_at(size_t index) {
    const paddle::Tensor& x = op_.InputAt(index);
    const Tensor tensor = from_paddle(x);
    if (!first_ && tensor && dense(x).Holder()) first_ = &x;
    if (tensor.array) require(x.place() == place(), "an input is on ", x.place(), "; expected ", place());
    return tensor;
  }

  template <class T>
  const T& attribute() {
    return paddle::any_cast<const T&>(op_.Attrs().at(attributes_read_++));
  }

  Tensor keep(paddle::Tensor x, Role role) {
    return from_paddle((role == Role::kOutput ? outputs_ : temporaries_).emplace_back(std::move(x)));
  }

  paddle::CustomOpKernelContext& op_;
  size_t inputs_read_ = 0, attributes_read_ = 0;
  const paddle::Tensor* first_ = nullptr;
  std::deque<paddle::Tensor> outputs_, temporaries_;
};

// The kernel function of the custom op for `Operator`.
template <class Operator>
void kernel(paddle::CustomOpKernelContext* op) try {
  Call call(*op);
  read_record<Operator>(call).run(call);
  const std::vector<paddle::Tensor> outputs = call.outputs();
  const std::vector<paddle::Tensor*>& slots = *op->AllMutablePlainOutput();
  require(slots.size() == outputs.size(), "the op made ", outputs.size(), " outputs; expected ",
          slots.size());
  for (size_t i = 0; i < outputs.size(); ++i) paddle::AssignTensorImpl(outputs[i], slots[i]);
} catch (const std::invalid_argument& error) {
  PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
} catch (const std::bad_alloc&) {
  PADDLE_THROW(
      common::errors::ResourceExhausted("there is no memory for a kernel's output or scratch space"));
}

}  // namespace pf::custom_op
