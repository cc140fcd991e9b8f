// A tensor's sizes, and the checks' way to fail.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <sstream>
#include <stdexcept>

#include "api/array.h"

namespace pf {

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Both bindings turn a failure into ValueError.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) refuse(parts...);
}

// Held in place: a one-token call has no time for the heap.
class Shape {
 public:
  Shape() {}
  Shape(const int64_t* sizes, int64_t rank) : rank_(rank) {
    require(0 <= rank && rank <= kMaxRank, "a tensor has rank ", rank, "; expected at most ", kMaxRank);
    for (int axis = 0; axis < rank; ++axis) sizes_[axis] = sizes[axis];
  }
  Shape(std::initializer_list<int64_t> sizes) : Shape(sizes.begin(), sizes.size()) {}

  int rank() const { return rank_; }
  const int64_t* begin() const { return sizes_; }
  const int64_t* end() const { return sizes_ + rank_; }
  int64_t operator[](int axis) const { return sizes_[axis]; }
  int64_t& operator[](int axis) { return sizes_[axis]; }
  int64_t last() const { return sizes_[rank_ - 1]; }
  bool is_empty() const { return std::find(begin(), end(), 0) != end(); }

  bool operator==(const Shape& other) const {
    bool equal = rank_ == other.rank_;
    for (int axis = 0; equal && axis < rank_; ++axis) equal = sizes_[axis] == other[axis];
    return equal;
  }

  Shape with_last(int64_t size) const {
    Shape changed = *this;
    if (rank_) changed[rank_ - 1] = size;
    return changed;
  }

  // The product of all sizes but the last, and of all.
  int64_t rows() const { return product(rank_ - 1); }
  int64_t elements() const { return is_empty() ? 0 : product(rank_); }

  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    out << '[';
    for (int axis = 0; axis < shape.rank(); ++axis) out << (axis ? ", " : "") << shape[axis];
    return out << ']';
  }

 private:
  int64_t product(int axes) const {
    constexpr int64_t kLimit = int64_t{1} << 56;  // leaves room to count bytes
    int64_t count = 1;
    for (int axis = 0; axis < axes; ++axis) {
      const bool overflows = __builtin_mul_overflow(count, sizes_[axis], &count);
      require(!overflows && count < kLimit, "shape ", *this, " is too large");
    }
    return count;
  }

  int rank_ = 0;
  int64_t sizes_[kMaxRank];  // those past the rank are never read
};

}  // namespace pf
