// Linears and attention on whichever matrix units serve. Field cases 39 and 41 to 43.
#include <thread>

#include "api/attention.h"
#include "api/linear.h"
#include "api/pack.h"
#include "cpu/runtime/units.h"
#include "driver.h"

namespace {

using Floats = std::vector<float>;

struct Layer {
  int64_t k, n;
  std::vector<char> words;
  Floats scales;
  LinearPart part;

  Layer(DType dtype, Floats weight, int64_t k) : k(k), n(weight.size() / k), scales(n) {
    const bool int8 = dtype == DType::kInt8;
    const PackedFormat& format =
        packed_format(int8 ? WeightFormat::kInt8Words : WeightFormat::kBFloat16Words);
    const Shape shape = format.stored_shape(k, n);
    words.assign(shape[0] * shape[1] * kPanel * size_of(dtype), 0x55);
    part = {
        {{words.data(), dtype}, shape[1] * kPanel, format.id, false, int8 ? scales.data() : nullptr}, {}, n};
    float max_abs;
    const PackArgs args{{{weight.data()}, n}, k, n, part.weight, &max_abs};
    cpu::run(&args);
  }

  Floats operator()(Floats x) const {
    const int64_t m = x.size() / k;
    Floats y(m * n);
    LinearArgs args{{{x.data()}, k}, m, k, &part, 1, {y.data()}, n};
    args.may_round_x = true;
    cpu::run(&args);
    return y;
  }
};

Floats table(int64_t rows, int64_t columns, const std::function<float(int64_t, int64_t)>& value) {
  Floats values(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) values[i] = value(i / columns, i % columns);
  return values;
}

bool close(const Floats& found, const Floats& expected, double relative) {
  return std::equal(found.begin(), found.end(), expected.begin(), expected.end(),
                    [&](double x, double y) { return std::abs(x - y) <= relative * std::abs(y); });
}

// Integers lose nothing in either dtype, with 127 in each column and the top level in each 128 inputs. For a
// unit that sums in 16 bits, that is 31 throughout a four.
void check_integers(DType dtype, int64_t m, int64_t k, int64_t n) {
  const auto integer = [](bool extreme) { return extreme ? 127.f : generator() % 255 - 127.f; };
  const cpu::Unit* const unit = cpu::unit_for(dtype);
  const Floats x = table(m, k, [&](int64_t, int64_t j) {
    if (!unit || !unit->sums_in_16_bits) return integer(j % 128 == 0);
    return j % 128 < 6 ? 31.f : generator() % 63 - 31.f;
  });
  const Floats w = table(k, n, [&](int64_t i, int64_t) { return integer(i == 0); });
  const Floats expected = table(m, n, [&](int64_t i, int64_t j) {
    double sum = 0;
    for (int64_t at = 0; at < k; ++at) sum += x[i * k + at] * w[at * n + j];
    return sum;
  });
  judge("units: integers", Layer(dtype, w, k)(x) == expected);
}

void check_rows_alone(DType dtype) {
  constexpr int64_t kRows = 37, kDepth = 300, kWidth = 70;
  const auto random = [](int64_t, int64_t) {
    return std::pow(std::normal_distribution<float>()(generator), 5);
  };
  const Layer layer(dtype, table(kDepth, kWidth, random), kDepth);
  const Floats x = table(kRows, kDepth, random), together = layer(x);
  Floats alone;
  for (auto row = x.begin(); row != x.end(); row += kDepth) {
    const Floats y = layer({row, row + kDepth});
    alone.insert(alone.end(), y.begin(), y.end());
  }
  judge("units: a row alone", alone == together);
}

void check_field_cases(DType dtype) {
  const Layer signs(dtype, table(64, 2, [](int64_t, int64_t j) { return 1 - 2 * j; }), 64);
  for (const int64_t m : {1, 5}) {
    const Floats expected = table(m, 2, [](int64_t, int64_t j) { return 64 - 128 * j; });
    judge("units: no saturation", close(signs(Floats(m * 64, 1)), expected, 1e-6));
  }
  const Layer columns(dtype, table(64, 6, [](int64_t, int64_t j) { return j + 1; }), 64);
  const Floats x = table(3, 64, [](int64_t i, int64_t) { return i + 1; });
  const Floats expected = table(3, 6, [](int64_t i, int64_t j) { return 64 * (i + 1) * (j + 1); });
  judge("units: an odd number of rows", close(columns(x), expected, 1e-6));
  std::thread([&] { judge("units: a new thread", close(columns(x), expected, 1e-6)); }).join();
}

void check_attention(Compute compute, int64_t queries, int64_t keys, int64_t size) {
  Values q(DType::kFloat32, queries * size), k(DType::kFloat32, keys * size), v(DType::kFloat32, keys * size);
  Values wide = q, narrow = q, stats(DType::kFloat32, 2 * queries);
  AttentionArgs a{};
  a.q = {q, 0, size, size}, a.k = {k, 0, size, size}, a.v = {v, 0, size, size}, a.stats = stats.floats();
  a.batch = a.heads = a.kv_heads = 1, a.queries = queries, a.keys = keys, a.head_dim = size;
  a.left = 101, a.right = 0, a.scale = 0.125;
  a.out = {wide, 0, size, size};
  cpu::run(&a);
  a.out.base = narrow, a.compute = compute;
  cpu::run(&a);
  bool near = true;
  for (int64_t i = 0; i < queries * size; ++i) near &= std::abs(narrow.stored(i) - wide.stored(i)) < 0.03;
  judge("units: attention", near);
}

}  // namespace

void check_units() {
  for (const DType dtype : {DType::kInt8, DType::kBFloat16}) {
    for (int64_t m = 1; m <= 17; ++m) check_integers(dtype, m, 9 * m, 5 * m);
    check_integers(dtype, 67, 1000, 99);
    check_rows_alone(dtype);
    check_field_cases(dtype);
  }
  for (const Compute compute : {Compute::kInt8, Compute::kBFloat16}) {
    check_attention(compute, 70, 215, 72);
    check_attention(compute, 33, 33, 17);
  }
}
