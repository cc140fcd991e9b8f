// One call of an operator: it checks tensors, makes outputs and launches kernels through this.
// A binding can be called past the package's validation, so nothing is trusted.
#pragma once

#include "api/kernels.h"
#include "api/tensor.h"

namespace pf {

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes kFloats = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
inline constexpr DTypes kIndices = {DType::kInt32, DType::kInt64};

inline float* as_floats(Array x) { return static_cast<float*>(x.data); }

class Context {
 public:
  enum class Role { kOutput, kTemporary };

  // What a binding provides. New tensors are contiguous, and outputs are returned in the order made.
  virtual Tensor empty(const Shape& shape, DType dtype, Role role) = 0;
  virtual Tensor clone(const Tensor& x, Role role) = 0;
  virtual Tensor zeros(const Shape& shape, DType dtype) = 0;  // a temporary
  virtual void skip_output() = 0;
  virtual bool wants_next_output() const { return true; }
  virtual bool on_host() const = 0;
  virtual void launch(Job job) = 0;

  static void check(const char* name, const Tensor& x, const Shape& shape, DTypes dtypes) {
    require(bool(x), name, " is missing");
    require(x.shape == shape, name, " has shape ", x.shape, "; expected ", shape);
    require(std::find(dtypes.begin(), dtypes.end(), x.array.dtype) != dtypes.end(), name,
            " has a dtype that this op does not take here");
    require(x.array || shape.is_empty(), name, " holds no data");
  }

  // The elements of x, contiguous, and apart from any tensor that this call writes into.
  Array read(const char* name, const Tensor& x, const Shape& shape, DTypes dtypes = kFloats) {
    check(name, x, shape, dtypes);
    return x.contiguous && !is_written(x) ? x.array : clone(x, Role::kTemporary).array;
  }
  Array read_optional(const char* name, const Tensor& x, const Shape& shape, DTypes dtypes = kFloats) {
    return x ? read(name, x, shape, dtypes) : Array{};
  }
  float* read_floats(const char* name, const Tensor& x, const Shape& shape) {
    return as_floats(read(name, x, shape, {DType::kFloat32}));
  }
  Array read_or_zeros(const char* name, const Gradient& x, const Shape& shape, DType dtype) {
    return x ? read(name, x, shape, {dtype}) : zeros(shape, dtype).array;
  }
  Array modify(const char* name, const InPlace& x, const Shape& shape, DTypes dtypes = kFloats) {
    check(name, x, shape, dtypes);
    require(x.contiguous, name, " is strided; expected a contiguous tensor to write into");
    return x.array;
  }

  Array output(const Shape& shape, DType dtype) { return empty(shape, dtype, Role::kOutput).array; }
  float* output_floats(const Shape& shape) { return as_floats(output(shape, DType::kFloat32)); }
  // Null if the caller has no use for it.
  float* output_statistics(const Shape& shape) {
    return wants_next_output() ? output_floats(shape) : nullptr;
  }
  // The gradient of an optional input.
  Array output_gradient(const char* name, const Tensor& x, const Shape& shape) {
    if (!x) {
      skip_output();
      return {};
    }
    check(name, x, shape, kFloats);
    return output(shape, x.array.dtype);
  }
  // The gradient of an input that may be frozen. Paddle then discards it, but insists on a tensor.
  Array output_gradient_if(bool trains, const Shape& shape, DType dtype) {
    const Array gradient = output(trains ? shape : Shape{1}, dtype);
    return trains ? gradient : Array{};
  }

  // Every index is below `limit`, and at least 0 unless negative ones are padding. A device's kernel checks
  // its own, since reading them here would stall it.
  void check_indices(const char* name, Array ids, int64_t count, int64_t limit,
                     bool negative_is_padding = false) const {
    if (!on_host()) return;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = ids.index_at(i);
      require(id < limit && (id >= 0 || negative_is_padding), name, " holds ", id,
              "; expected values in [0, ", limit, ")");
    }
  }

 protected:
  ~Context() = default;

  InPlace will_write(const Tensor& x) {
    if (x.contiguous) written_[written_count_++] = x;
    return {x};
  }

 private:
  bool is_written(const Tensor& x) const {
    for (int i = 0; i < written_count_; ++i) {
      if (overlap(x, written_[i])) return true;
    }
    return false;
  }

  Tensor written_[2];  // at most a cache's keys and values
  int written_count_ = 0;
};

}  // namespace pf
