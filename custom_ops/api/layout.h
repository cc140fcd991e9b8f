// Axis orders and broadcasting, as strides.
#pragma once

#include <string_view>

#include "api/context.h"

namespace pf {

// Where a layout such as "bshd" puts its batch, sequence and head axes.
class Layout {
 public:
  explicit Layout(std::string_view name) : b_(name.find('b')), s_(name.find('s')), h_(name.find('h')) {
    require(name == "bshd" || name == "bhsd" || name == "sbhd", "layout is '", name,
            "'; expected 'bshd', 'bhsd' or 'sbhd'");
  }

  int64_t batch(const Shape& shape) const { return shape[b_]; }
  int64_t tokens(const Shape& shape) const { return shape[s_]; }
  int64_t heads(const Shape& shape) const { return shape[h_]; }

  Shape shape(int64_t batch, int64_t tokens, int64_t heads, int64_t head_dim) const {
    Shape shape{0, 0, 0, head_dim};
    shape[b_] = batch;
    shape[s_] = tokens;
    shape[h_] = heads;
    return shape;
  }

  Heads view(Array data, const Shape& shape) const {
    const int64_t strides[] = {Shape{shape[1], shape[2], shape[3]}.elements(),
                               Shape{shape[2], shape[3]}.elements(), shape[3]};
    return {data, strides[b_], strides[s_], strides[h_]};
  }

  // On the host, a slice with whole heads, such as q in a merged projection, is read where it lies.
  Heads read(Context& context, const char* name, const Tensor& x, const Shape& shape, DTypes dtypes) const {
    if (x.contiguous || x.strides[3] != 1 || !context.on_host())
      return view(context.read(name, x, shape, dtypes), shape);
    Context::check(name, x, shape, dtypes);
    return {x.array, x.strides[b_], x.strides[s_], x.strides[h_]};
  }

 private:
  int b_, s_, h_;
};

// An optional bool or additive mask that broadcasts to `target`. Fills `strides`, with 0 for a broadcast
// axis.
inline Array read_mask(Context& context, const Tensor& mask, const Shape& target, int64_t* strides) {
  if (!mask) return {};
  const Shape& shape = shape_of("mask", mask, 0, target.rank());
  const int missing_axes = target.rank() - shape.rank();
  int64_t stride = shape.is_empty() ? 0 : 1;
  for (int axis = target.rank() - 1; axis >= 0; --axis) {
    const int64_t size = axis < missing_axes ? 1 : shape[axis - missing_axes];
    require(size == 1 || size == target[axis], "mask has shape ", shape, "; expected one that broadcasts to ",
            target);
    strides[axis] = size == 1 ? 0 : stride;
    stride *= size;
  }
  return context.read("mask", mask, shape,
                      {DType::kBool, DType::kFloat32, DType::kBFloat16, DType::kFloat16});
}

}  // namespace pf
