// pack_weight and unpack_weight, which must be exact.
#include <cfloat>

#include "api/pack.h"
#include "driver.h"

namespace {

// A packed [k, n] weight. Its memory starts out as garbage, so that unwritten padding shows.
struct Packed {
  int64_t k, n, padded_n;
  Values elements;
  std::vector<float> scales;
  float max_abs = -1;

  Packed(const Matrix& weight, int64_t k, int64_t n, DType dtype)
      : k(k),
        n(n),
        padded_n((n + kPanel - 1) / kPanel * kPanel),
        elements(dtype, k * padded_n),
        scales(n, -1) {
    const PackArgs args{weight, k, n, matrix(), &max_abs};
    cpu::run(&args);
  }

  bool is_int8() const { return elements.dtype == DType::kInt8; }
  Matrix matrix() {
    return {elements, k * kPanel, panels_of(elements.dtype), false, is_int8() ? scales.data() : nullptr};
  }
  double element(int64_t i, int64_t j) const {
    const int64_t at = (j / kPanel * k + i) * kPanel + j % kPanel;
    return is_int8() ? static_cast<int8_t>(elements.bytes[at]) : elements.stored(at);
  }
  Values unpack(DType dtype) {
    Values out(dtype, k * n);
    const UnpackArgs args{matrix(), k, n, out};
    cpu::run(&args);
    return out;
  }
};

void check_round_trip(DType source, DType target, int64_t k, int64_t n, bool transposed) {
  const int64_t stride = (transposed ? k : n) + 3;
  Values weight(source, (transposed ? n : k) * stride);
  Packed packed({weight, stride, WeightFormat::kRowMajor, transposed}, k, n, target);
  const Values unpacked = packed.unpack(DType::kFloat32), narrowed = packed.unpack(source);

  bool packs = true, unpacks = true;
  float max_abs = 0;
  Doubles values(k * n);
  for (int64_t j = 0; j < n; ++j) {
    std::vector<float> column(k);
    float column_max = 0;
    for (int64_t i = 0; i < k; ++i) {
      column[i] = weight[transposed ? j * stride + i : i * stride + j];
      column_max = std::max(column_max, std::abs(column[i]));
    }
    max_abs = std::max(max_abs, column_max);
    const float scale = packed.is_int8() ? column_max / 127 : 1;
    if (packed.is_int8()) packs &= packed.scales[j] == scale;
    for (int64_t i = 0; i < k; ++i) {
      const float element = packed.is_int8() && scale != 0 ? std::nearbyint(column[i] / scale) : column[i];
      const float value = element * scale;
      values[i * n + j] = value;
      packs &= packed.element(i, j) == element;
      unpacks &= unpacked.stored(i * n + j) == value;
    }
  }
  for (int64_t j = n; j < packed.padded_n; ++j) {
    for (int64_t i = 0; i < k; ++i) packs &= packed.element(i, j) == 0;
  }
  judge("pack", packs && packed.max_abs == max_abs);
  judge("unpack", unpacks);
  expect_values("unpack: to the source's dtype", narrowed, values);
}

Packed pack_column(std::vector<float> column, DType dtype) {
  return Packed({{column.data(), DType::kFloat32}, 1}, column.size(), 1, dtype);
}

void check_int8_extremes() {
  const Values tiny = pack_column({1e-30f, 1e-30f}, DType::kInt8).unpack(DType::kFloat32);
  judge("pack: a tiny column", std::abs(tiny.stored(1) / 1e-30 - 1) < 1e-6);

  const Packed zeros = pack_column({0, -0.f}, DType::kInt8);
  judge("pack: a column of zeros",
        zeros.scales[0] == 0 && zeros.element(0, 0) == 0 && zeros.element(1, 0) == 0);

  // The scale rounds down to the smallest subnormal, and then to 0.
  const Packed coarse = pack_column({180 * FLT_TRUE_MIN, -180 * FLT_TRUE_MIN}, DType::kInt8);
  judge("pack: a subnormal scale", coarse.element(0, 0) == 127 && coarse.element(1, 0) == -127);
  const Packed vanishing = pack_column({FLT_TRUE_MIN, 0}, DType::kInt8);
  judge("pack: a scale that underflows", vanishing.scales[0] == 0 && vanishing.element(0, 0) == 0);

  const Packed ties = pack_column({127, 0.5, 1.5, -2.5}, DType::kInt8);
  judge("pack: int8 ties", ties.element(1, 0) == 0 && ties.element(2, 0) == 2 && ties.element(3, 0) == -2);

  judge("pack: NaN is reported", std::isnan(pack_column({1, -NAN, INFINITY}, DType::kInt8).max_abs));
  judge("pack: infinity is reported", pack_column({1, -INFINITY}, DType::kFloat16).max_abs == INFINITY);
}

void check_bfloat16_rounding() {
  Packed packed = pack_column({0x1.01p0f, 0x1.03p0f, 0x1p-130f}, DType::kBFloat16);
  judge("pack: bfloat16 ties", packed.element(0, 0) == 1 && packed.element(1, 0) == 0x1.04p0);
  judge("pack: bfloat16 subnormals", packed.unpack(DType::kBFloat16).stored(2) == 0x1p-130);
}

}  // namespace

void check_packing() {
  const std::pair<int64_t, int64_t> shapes[] = {{0, 5}, {3, 0}, {1, 1}, {37, 21}, {250, 290}, {3100, 35}};
  for (const DType source : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    for (const DType target : {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kInt8}) {
      for (const auto& [k, n] : shapes) {
        check_round_trip(source, target, k, n, /*transposed=*/false);
        check_round_trip(source, target, k, n, /*transposed=*/true);
      }
    }
  }
  check_int8_extremes();
  check_bfloat16_rounding();
}
