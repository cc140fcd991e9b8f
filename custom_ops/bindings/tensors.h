// Paddle's tensors as kernel arguments. An op can be called directly, so it trusts nothing.
#pragma once

#include <algorithm>
#include <sstream>
#include <string>
#include <vector>

#include "args.h"
#include "bindings/dense.h"
#include "cpu/runtime.h"
#include "paddle/common/enforce.h"

namespace pf::bindings {

using paddle::DataType;
using paddle::Tensor;
using MaybeTensor = paddle::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Shape = std::vector<int64_t>;
using MaybeShape = paddle::optional<Shape>;
using Shapes = std::vector<Shape>;
using MaybeDataType = paddle::optional<DataType>;
using DataTypes = std::vector<DataType>;

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
  return out << ']';
}

template <class... Words>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Words&... words) {
  std::ostringstream message;
  (message << ... << words);
  PADDLE_THROW(common::errors::InvalidArgument("%s", message.str()));
}

// Raises ValueError.
template <class... Words>
void require(bool holds, const Words&... words) {
  if (!holds) refuse(words...);
}

inline const phi::DenseTensor& require_dense(const char* name, const Tensor& x) {
  const phi::DenseTensor* const found = dense(x);
  require(found, name, " is not a dense tensor");
  return *found;
}

inline Shape shape_of(const char* name, const Tensor& x, size_t least_rank, size_t most_rank = kMaxRank) {
  const phi::DDim& dims = require_dense(name, x).meta().dims;
  const Shape shape(dims.Get(), dims.Get() + std::max(dims.size(), 0));
  require(least_rank <= shape.size() && shape.size() <= most_rank, name, " has shape ", shape,
          "; expected rank ", least_rank, " to ", most_rank);
  return shape;
}

inline Shape with_last(Shape shape, int64_t size) {
  if (!shape.empty()) shape.back() = size;
  return shape;
}

// The product of all sizes but the last.
inline int64_t rows_of(const Shape& shape) {
  int64_t rows = 1;
  for (size_t i = 0; i + 1 < shape.size(); ++i)
    require(!__builtin_mul_overflow(rows, shape[i], &rows), "shape ", shape, " is too large");
  return rows;
}

inline bool present(const MaybeTensor& x) { return x && x->defined(); }

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes kFloats = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
inline constexpr DTypes kIndices = {DType::kInt32, DType::kInt64};

// One call of an op. Every tensor that it reads or makes is on the place of the first.
class Call {
 public:
  explicit Call(const Tensor& first) : first_(first), place_(place_of(first)) {}

  const Tensor& first() const { return first_; }
  bool on_host() const { return place_.GetType() == phi::AllocationType::CPU; }

  Array read(const char* name, const Tensor& x, const Shape& shape, DTypes dtypes = kFloats) const {
    const phi::DenseTensor& found = require_dense(name, x);
    const phi::DenseTensorMeta& meta = found.meta();
    if (meta.dims.size() != int(shape.size()) || !std::equal(shape.begin(), shape.end(), meta.dims.Get()))
      refuse(name, " has shape ", shape_of(name, x, 0), "; expected ", shape);
    const auto dtype =
        std::find_if(dtypes.begin(), dtypes.end(), [&](DType d) { return paddle_dtype(d) == meta.dtype; });
    require(dtype != dtypes.end(), name, " has dtype ", meta.dtype, ", which this op does not take here");
    if (std::count(shape.begin(), shape.end(), 0)) return {nullptr, *dtype};
    require(found.initialized(), name, " holds no data");
    const paddle::Place& place = found.Holder()->place();
    require(place == place_, name, " is on ", place, "; expected ", place_);
    require(is_contiguous(meta), name, " is strided; expected a contiguous tensor");
    return {const_cast<void*>(found.data()), *dtype};
  }
  Array read(const char* name, const MaybeTensor& x, const Shape& shape, DTypes dtypes = kFloats) const {
    return present(x) ? read(name, *x, shape, dtypes) : Array{};
  }
  float* read_floats(const char* name, const Tensor& x, const Shape& shape) const {
    return static_cast<float*>(read(name, x, shape, {DType::kFloat32}).data);
  }
  // The gradient of an output. Paddle passes none for an output that the loss does not use.
  Array read_incoming(const char* name, const Tensor& x, const Shape& shape, DType dtype) {
    return read(name,
                x.defined() ? x : zeros_.emplace_back(paddle::full(shape, 0, paddle_dtype(dtype), place_)),
                shape, {dtype});
  }

  // Appends an uninitialised output to the results.
  Array make(const Shape& shape, DType dtype) {
    int64_t count;
    require(!__builtin_mul_overflow(rows_of(shape), shape.back(), &count) && count < int64_t{1} << 56,
            "an output of shape ", shape, " is too large");
    Tensor& out =
        results_.emplace_back(count && on_host() ? on_buffer(shape, dtype, count * size_of(dtype))
                                                 : paddle::empty(shape, paddle_dtype(dtype), place_));
    return {count ? out.data() : nullptr, dtype};
  }
  float* make_floats(const Shape& shape) { return static_cast<float*>(make(shape, DType::kFloat32).data); }
  // The gradient of an optional input.
  Array make_gradient(const char* name, const MaybeTensor& x, const Shape& shape) {
    if (present(x)) return make(shape, read(name, x, shape).dtype);
    results_.emplace_back();
    return {};
  }
  // The gradient of an input that may be frozen. Paddle then discards it, but insists on a tensor.
  Array make_gradient(bool trains, const Shape& shape, DType dtype) {
    const Array gradient = make(trains ? shape : Shape{1}, dtype);
    return trains ? gradient : Array{};
  }

  Tensors results() { return std::move(results_); }

 private:
  static paddle::Place place_of(const Tensor& x) {
    const phi::DenseTensor* const found = dense(x);
    require(found && found->Holder(), "the first input holds no data");
    return found->Holder()->place();
  }
  Tensor on_buffer(const Shape& shape, DType dtype, int64_t bytes) const try {
    struct Owner {
      cpu::Buffer buffer;
      phi::Allocation view;
      Owner(int64_t bytes, const paddle::Place& place) : buffer(bytes), view(buffer.data(), bytes, place) {}
    };
    const auto owner = std::make_shared<Owner>(bytes, place_);
    const phi::DenseTensorMeta meta(paddle_dtype(dtype), phi::DDim(shape.data(), shape.size()));
    return Tensor(
        std::make_shared<phi::DenseTensor>(std::shared_ptr<phi::Allocation>(owner, &owner->view), meta));
  } catch (const std::bad_alloc&) {
    PADDLE_THROW(common::errors::ResourceExhausted("there is no memory for an output of %d bytes", bytes));
  }
  static DataType paddle_dtype(DType dtype) {
    constexpr DataType kInOrder[] = {DataType::FLOAT32, DataType::BFLOAT16, DataType::FLOAT16, DataType::INT8,
                                     DataType::BOOL,    DataType::INT32,    DataType::INT64};
    return kInOrder[static_cast<int>(dtype)];
  }

  const Tensor& first_;
  const paddle::Place place_;
  Tensors results_, zeros_;
};

// Every index is below `limit`, and at least 0 unless negative ones are padding. A device's kernel checks
// its own, since reading them here would stall it.
inline void check_indices(const Call& call, const char* name, Array ids, int64_t count, int64_t limit,
                          bool negative_is_padding = false) {
  if (!call.on_host()) return;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = ids.index_at(i);
    require(id < limit && (id >= 0 || negative_is_padding), name, " holds ", id, "; expected values in [0, ",
            limit, ")");
  }
}

// Where a layout such as "bshd" puts its batch, sequence and head axes.
class Layout {
 public:
  explicit Layout(const std::string& name) : b_(name.find('b')), s_(name.find('s')), h_(name.find('h')) {
    require(name == "bshd" || name == "bhsd" || name == "sbhd", "layout is '", name,
            "'; expected 'bshd', 'bhsd' or 'sbhd'");
  }
  int64_t batch(const Shape& shape) const { return shape[b_]; }
  int64_t tokens(const Shape& shape) const { return shape[s_]; }
  int64_t heads(const Shape& shape) const { return shape[h_]; }
  Shape shape(int64_t batch, int64_t tokens, int64_t heads, int64_t head_dim) const {
    Shape shape(4, head_dim);
    shape[b_] = batch, shape[s_] = tokens, shape[h_] = heads;
    return shape;
  }
  Heads view(Array data, const Shape& shape) const {
    const int64_t strides[] = {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3]};
    return {data, strides[b_], strides[s_], strides[h_]};
  }

 private:
  size_t b_, s_, h_;
};

// A bool or additive mask that broadcasts to `target`. Fills `strides`, with 0 for a broadcast axis.
inline Array read_mask(const Call& call, const MaybeTensor& mask, const Shape& target, int64_t* strides) {
  if (!present(mask)) return {};
  const Shape shape = shape_of("mask", *mask, 0, target.size());
  int64_t stride = 1;
  for (size_t back = 1; back <= target.size(); ++back) {
    const int64_t size = back <= shape.size() ? shape[shape.size() - back] : 1;
    require(size == 1 || size == target[target.size() - back], "mask has shape ", shape,
            "; expected one that broadcasts to ", target);
    strides[target.size() - back] = size == 1 ? 0 : stride;
    stride *= size;
  }
  return call.read("mask", *mask, shape, {DType::kBool, DType::kFloat32, DType::kBFloat16, DType::kFloat16});
}

}  // namespace pf::bindings
