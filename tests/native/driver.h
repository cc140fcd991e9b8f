// Values and comparisons for driver*.cc. Nothing here comes from the kernels but their argument types.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "api/matrix.h"
#include "cpu/runtime/run.h"

using namespace pf;
using Doubles = std::vector<double>;

inline std::mt19937 generator(0);
inline int passed = 0, failed = 0;
inline std::string setting = "runtime";  // named in each failure

// The same values twice: in a dtype for the kernel, and as doubles for the reference.
struct Values {
  DType dtype;
  std::vector<char> bytes;
  Doubles exact;

  // Random multiples of 1/64 in (-2, 2), which every float dtype holds exactly; for int8, of 1.
  Values(DType dtype, int64_t size) : dtype(dtype), bytes(size * size_of(dtype)), exact(size) {
    for (int64_t i = 0; i < size; ++i) {
      const int8_t steps = static_cast<int>(generator() % 255) - 127;
      const float value = exact[i] = dtype == DType::kInt8 ? steps : steps / 64.f;
      int exponent;
      const float fraction = std::frexp(std::abs(value), &exponent);
      const uint16_t half =
          steps ? (steps < 0) << 15 | (exponent + 14) << 10 | int(fraction * 2048 - 1024) : 0;
      const void* from = dtype == DType::kFloat32    ? static_cast<const void*>(&value)
                         : dtype == DType::kBFloat16 ? reinterpret_cast<const char*>(&value) + 2
                         : dtype == DType::kFloat16  ? static_cast<const void*>(&half)
                                                     : &steps;
      std::memcpy(&bytes[i * size_of(dtype)], from, size_of(dtype));
    }
  }

  operator Array() { return {bytes.data(), dtype}; }
  float* floats() { return reinterpret_cast<float*>(bytes.data()); }
  double operator[](int64_t i) const { return exact[i]; }

  // What the kernel wrote.
  double stored(int64_t i) const {
    const char* from = &bytes[i * size_of(dtype)];
    if (dtype == DType::kFloat16) {
      uint16_t half;
      std::memcpy(&half, from, 2);
      const int exponent = half >> 10 & 31, fraction = half & 1023;
      const double size = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
      return half >> 15 ? -size : size;
    }
    float value = 0;
    const size_t size = dtype == DType::kFloat32 ? 4 : 2;
    std::memcpy(reinterpret_cast<char*>(&value) + 4 - size, from, size);
    return value;
  }

  double tolerance() const {
    return dtype == DType::kFloat32 ? 2e-5 : dtype == DType::kFloat16 ? 2e-3 : 2e-2;
  }
};

inline WeightFormat panels_of(DType dtype) {
  if (dtype == DType::kFloat32) return WeightFormat::kFloat32Panels;
  if (dtype == DType::kBFloat16) return WeightFormat::kBFloat16Panels;
  return dtype == DType::kFloat16 ? WeightFormat::kFloat16Panels : WeightFormat::kInt8Panels;
}

void check_packing();                  // driver_pack.cc
void check_units();                    // driver_units.cc
void check_runtime();                  // driver_runtime.cc
void run_on_new_threads(int threads);  // driver_runtime.cc

using Reference = std::function<Doubles()>;

inline void judge(const std::string& name, bool close) {
  if (!close) std::printf("FAILED %s (%s)\n", name.c_str(), setting.c_str());
  ++(close ? passed : failed);
}

inline void expect_values(const std::string& name, const Values& found, const Doubles& expected) {
  bool close = found.exact.size() == expected.size();
  for (size_t i = 0; close && i < expected.size(); ++i)
    close = std::abs(found.stored(i) - expected[i]) <= found.tolerance() * (1 + std::abs(expected[i]));
  judge(name, close);
}

// Holds `found` against central differences of sum(reference() * incoming), at both ends of x and between.
inline void expect_gradient(const std::string& name, const Values& found, Values& x, const Values& incoming,
                            const Reference& reference) {
  bool close = true;
  for (const size_t i : {size_t{0}, generator() % x.exact.size(), x.exact.size() - 1}) {
    const double value = x[i], step = 1e-5;
    double slope = 0;
    for (const int side : {-1, 1}) {
      x.exact[i] = value + side * step;
      const Doubles y = reference();
      for (size_t j = 0; j < y.size(); ++j) slope += side * y[j] * incoming[j] / (2 * step);
    }
    x.exact[i] = value;
    close &= std::abs(found.stored(i) - slope) <= found.tolerance() * (1 + std::abs(slope));
  }
  judge(name, close);
}
