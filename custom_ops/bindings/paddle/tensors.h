// Between Paddle's C++ tensors and ours.
#pragma once

#include "api/tensor.h"
#include "cpu/runtime/memory.h"
#include "paddle/extension.h"
#include "paddle/phi/core/dense_tensor.h"

namespace pf::custom_op {

using paddle::DataType;

// In the order of DType.
inline constexpr DataType kDataTypes[] = {DataType::FLOAT32, DataType::BFLOAT16, DataType::FLOAT16,
                                          DataType::INT8,    DataType::BOOL,     DataType::INT32,
                                          DataType::INT64};

inline DataType to_paddle(DType dtype) { return kDataTypes[static_cast<int>(dtype)]; }
inline std::vector<int64_t> to_paddle(const Shape& shape) { return {shape.begin(), shape.end()}; }
inline Shape from_paddle(const std::vector<int64_t>& shape) { return Shape(shape.data(), shape.size()); }

inline const phi::DenseTensor& dense(const paddle::Tensor& x) {
  require(typeid(*x.impl().get()) == typeid(phi::DenseTensor), "an input is not a dense tensor");
  return static_cast<const phi::DenseTensor&>(*x.impl());
}

// `x` must outlive the result.
inline Tensor from_paddle(const paddle::Tensor& x) {
  if (!x.defined()) return {};
  const phi::DenseTensorMeta& meta = dense(x).meta();
  Tensor tensor{&x};
  tensor.shape = Shape(meta.dims.Get(), std::max(meta.dims.size(), 0));
  tensor.array.dtype =
      static_cast<DType>(std::find(std::begin(kDataTypes), std::end(kDataTypes), meta.dtype) - kDataTypes);
  if (!tensor.shape.is_empty() && dense(x).initialized()) {
    require(meta.is_contiguous(), "an input is strided; expected a contiguous tensor");
    tensor.array.data = const_cast<void*>(dense(x).data());
  }
  return tensor;
}

// A CPU tensor on memory that a released output may have left.
inline paddle::Tensor on_buffer(const Shape& shape, DType dtype) {
  struct Owner {
    cpu::Buffer buffer;
    phi::Allocation view;
    explicit Owner(int64_t bytes) : buffer(bytes), view(buffer.data(), bytes, phi::CPUPlace()) {}
  };
  const auto owner = std::make_shared<Owner>(shape.elements() * size_of(dtype));
  const phi::DenseTensorMeta meta(to_paddle(dtype), phi::DDim(shape.begin(), shape.rank()));
  const std::shared_ptr<phi::Allocation> allocation(owner, &owner->view);
  return paddle::Tensor(std::make_shared<phi::DenseTensor>(allocation, meta));
}

}  // namespace pf::custom_op
