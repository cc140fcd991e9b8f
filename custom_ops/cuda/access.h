// How a thread reads and writes: `Vectors` of one dtype where addresses allow, and else `Scalars`.
// Loading is apart from widening, so that a thread can have several loads in flight, in few registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <initializer_list>

#include "cuda/launch.h"

namespace pf::cuda {

constexpr int kVectorBytes = 16;

template <int kLanes>
struct Floats {
  float lanes[kLanes];

  PF_DEVICE float& operator[](int i) { return lanes[i]; }
  PF_DEVICE float operator[](int i) const { return lanes[i]; }
};

PF_DEVICE float not_a_number() { return __uint_as_float(0x7fc00000); }

// Each dtype's elements in a 32-bit word.
struct Float32 {
  static constexpr int kPerWord = 1;
  static PF_DEVICE float unpack(uint32_t word, int) { return __uint_as_float(word); }
  static PF_DEVICE uint32_t pack(const float* x) { return __float_as_uint(x[0]); }
};

struct BFloat16 {
  static constexpr int kPerWord = 2;
  static PF_DEVICE float unpack(uint32_t word, int i) {
    return __uint_as_float(i ? word & 0xffff0000 : word << 16);
  }
  static PF_DEVICE uint32_t pack(const float* x) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(x[0], x[1]);
    return reinterpret_cast<const uint32_t&>(pair);
  }
};

struct Float16 {
  static constexpr int kPerWord = 2;
  static PF_DEVICE float unpack(uint32_t word, int i) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(word >> 16 * i)));
  }
  static PF_DEVICE uint32_t pack(const float* x) {
    const __half2 pair = __floats2half2_rn(x[0], x[1]);
    return reinterpret_cast<const uint32_t&>(pair);
  }
};

template <class Body>
PF_DEVICE auto with_element(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(Float32{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  return body(Float16{});
}

template <class Element, int kCount = kVectorBytes / 4 * Element::kPerWord>
struct Vectors {
  static constexpr int kLanes = kCount, kWords = kLanes / Element::kPerWord;
  struct alignas(4 * kWords < kVectorBytes ? 4 * kWords : kVectorBytes) Raw {
    uint32_t words[kWords];
  };

  static PF_DEVICE Raw* address(Array array, int64_t i) {
    return reinterpret_cast<Raw*>(static_cast<char*>(array.data) + i * (4 / Element::kPerWord));
  }
  static PF_DEVICE Raw load(Array array, int64_t i) { return *address(array, i); }
  static PF_DEVICE void store(Array array, int64_t i, Raw raw) { *address(array, i) = raw; }

  static PF_DEVICE Floats<kLanes> widen(const Raw& raw) {
    Floats<kLanes> x;
    PF_UNROLL for (int i = 0; i < kLanes; ++i) {
      x[i] = Element::unpack(raw.words[i / Element::kPerWord], i % Element::kPerWord);
    }
    return x;
  }
  static PF_DEVICE Raw narrow(const Floats<kLanes>& x) {
    Raw raw;
    PF_UNROLL for (int i = 0; i < kWords; ++i) raw.words[i] = Element::pack(x.lanes + i * Element::kPerWord);
    return raw;
  }

  // Calls body(access) with as many lanes of another dtype: a weight's or a table's.
  template <class Body>
  static PF_DEVICE auto with_dtype(DType dtype, Body body) {
    return with_element(dtype, [&](auto element) { return body(Vectors<decltype(element), kLanes>{}); });
  }
};

// One element, whose dtype is looked up at every access: for odd widths, odd addresses and mixed dtypes.
struct Scalars {
  static constexpr int kLanes = 1;
  using Raw = Floats<1>;

  static PF_DEVICE Raw load(Array array, int64_t i) {
    if (array.dtype == DType::kFloat32) return {static_cast<const float*>(array.data)[i]};
    const uint16_t bits = static_cast<const uint16_t*>(array.data)[i];
    return {array.dtype == DType::kBFloat16 ? BFloat16::unpack(bits, 0) : Float16::unpack(bits, 0)};
  }
  static PF_DEVICE void store(Array array, int64_t i, Raw x) {
    const float pair[] = {x[0], 0};
    if (array.dtype == DType::kFloat32) {
      static_cast<float*>(array.data)[i] = x[0];
    } else {
      static_cast<uint16_t*>(array.data)[i] =
          static_cast<uint16_t>(array.dtype == DType::kBFloat16 ? BFloat16::pack(pair) : Float16::pack(pair));
    }
  }
  static PF_DEVICE Raw widen(Raw x) { return x; }
  static PF_DEVICE Raw narrow(Raw x) { return x; }

  template <class Body>
  static PF_DEVICE auto with_dtype(DType, Body body) {
    return body(Scalars{});
  }
};

// Whether a job can be done in vectors of `lanes` elements. `streamed` arrays must have `dtype`; `others`
// may have any. Absent arrays fit.
inline bool fits_vectors(int64_t lanes, DType dtype, std::initializer_list<Array> streamed,
                         std::initializer_list<Array> others, std::initializer_list<int64_t> extents) {
  const auto aligned = [&](Array x) {
    const int64_t bytes = lanes * size_of(x.dtype);
    return reinterpret_cast<uintptr_t>(x.data) % (bytes < kVectorBytes ? bytes : kVectorBytes) == 0;
  };
  bool fits = true;
  for (const Array& x : streamed) fits &= !x || (x.dtype == dtype && aligned(x));
  for (const Array& x : others) fits &= aligned(x);
  for (const int64_t extent : extents) fits &= extent % lanes == 0;
  return fits;
}

inline int64_t lanes_of(DType dtype) { return kVectorBytes / size_of(dtype); }

// Calls body(access), on the host.
template <class Body>
auto with_access(bool vectors, DType dtype, Body body) {
  if (!vectors) return body(Scalars{});
  if (dtype == DType::kFloat32) return body(Vectors<Float32>{});
  if (dtype == DType::kBFloat16) return body(Vectors<BFloat16>{});
  return body(Vectors<Float16>{});
}

}  // namespace pf::cuda
