// Runs every CPU kernel against plain loops in double precision. It needs neither Python nor Paddle:
//   c++ -std=c++17 -O1 -pthread -Icustom_ops tests/native/driver*.cc libpaddle_fusion_kernels.so
// It runs on every instruction set that the library supports here, on one thread and on three.
#include "driver.h"

#include "api/attention.h"
#include "api/cross_entropy.h"
#include "api/linear.h"
#include "api/norm.h"
#include "api/penalty.h"
#include "api/rope.h"
#include "api/softmax.h"
#include "cpu/runtime/features.h"
#include "cpu/runtime/units.h"

double log_sum_exp(const Doubles& x) {
  double sum = 0;
  for (const double value : x) sum += std::exp(value);
  return std::log(sum);
}

double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kGelu:
      return x / 2 * (1 + std::erf(x / std::sqrt(2.0)));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case Activation::kQuickGelu:
      return x / (1 + std::exp(-1.702 * x));
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kRelu:
      return std::max(x, 0.0);
    default:
      return x;
  }
}

void check_norm(DType dtype, int64_t rows, int64_t width, bool centred) {
  Values x(dtype, rows * width), weight(dtype, width), bias(dtype, width), out = x;
  const Reference reference = [&] {
    Doubles y;
    for (int64_t at = 0; at < rows * width; at += width) {
      double mean = 0, variance = 0;
      for (int64_t i = 0; centred && i < width; ++i) mean += x[at + i] / width;
      for (int64_t i = 0; i < width; ++i) variance += std::pow(x[at + i] - mean, 2) / width;
      for (int64_t i = 0; i < width; ++i)
        y.push_back((x[at + i] - mean) / std::sqrt(variance + 0.125) * (weight[i] + 0.5) + bias[i]);
    }
    return y;
  };
  const NormArgs a{x, {}, weight, bias, out, {}, rows, width, 0.125, 0.5, centred};
  cpu::run(&a);
  expect_values("norm", out, reference());

  Values incoming(dtype, rows * width), dx = x, dweight = weight, dbias = bias;
  const NormGradArgs g{x, weight, incoming, {}, dx, {}, dweight, dbias, rows, width, 0.125, 0.5, centred};
  cpu::run(&g);
  expect_gradient("norm: x", dx, x, incoming, reference);
  expect_gradient("norm: weight", dweight, weight, incoming, reference);
  expect_gradient("norm: bias", dbias, bias, incoming, reference);
}

void check_activation(DType dtype, int64_t rows, int64_t width, Activation activation, bool gated) {
  Values x(dtype, rows * width), other(dtype, gated ? rows * width : width), out = x;
  const Reference reference = [&] {
    Doubles y;
    for (int64_t i = 0; i < rows * width; ++i)
      y.push_back(gated ? activate(activation, x[i]) * other[i]
                        : activate(activation, x[i] + other[i % width]));
    return y;
  };
  ActivationGradArgs g{{x, {}, {}, out, rows, width, width, activation}};
  (gated ? g.forward.up : g.forward.bias) = other;
  cpu::run(&g.forward);
  expect_values("activation", out, reference());
  if (activation == Activation::kRelu) return;  // a difference across its corner means nothing

  Values incoming(dtype, rows * width), dx = x, dother = other;
  g.forward.out = incoming, g.x_grad = dx, (gated ? g.up_grad : g.bias_grad) = dother;
  cpu::run(&g);
  expect_gradient("activation: x", dx, x, incoming, reference);
  expect_gradient("activation: up or bias", dother, other, incoming, reference);
}

Heads heads_of(Array x, int64_t heads, int64_t size) { return {x, 0, heads * size, size}; }

void check_rope(DType dtype, int64_t size, int64_t width, bool interleaved) {
  const int64_t tokens = 3, heads = 2, count = tokens * heads * size;
  int32_t positions[] = {4, 0, 2};
  Values x(dtype, count), cos(dtype, 5 * width), sin(dtype, 5 * width), incoming(dtype, count), out = x;
  const Reference reference = [&] {
    Doubles y = x.exact;
    for (int64_t head = 0; head < tokens * heads; ++head) {
      for (int64_t pair = 0, at = head * size, row = positions[head / heads] * width; pair < width / 2;
           ++pair) {
        const int64_t i = interleaved ? 2 * pair : pair, j = interleaved ? i + 1 : i + width / 2;
        y[at + i] = x[at + i] * cos[row + i] - x[at + j] * sin[row + i];
        y[at + j] = x[at + j] * cos[row + j] + x[at + i] * sin[row + j];
      }
    }
    return y;
  };
  RopeArgs a{};
  RopeStream& s = a.streams[a.stream_count++];
  s.source = heads_of(x, heads, size), s.target = heads_of(out, heads, size), s.groups = 1, s.heads = heads;
  s.cos = cos, s.sin = sin, s.table_row_stride = s.width = width, s.table_rows = 5;
  a.positions = {positions, DType::kInt32};
  a.batch = 1, a.tokens = tokens, a.head_dim = size, a.interleaved = interleaved;
  cpu::run(&a);
  expect_values("rope", out, reference());

  s.source.base = incoming, a.transposed = true;
  cpu::run(&a);
  expect_gradient("rope: x", out, x, incoming, reference);
}

// Two query heads on one key head: causal, or else masked and soft-capped.
void check_attention(DType dtype, int64_t queries, int64_t keys, int64_t size, bool causal) {
  Values q(dtype, queries * 2 * size), k(dtype, keys * size), v(dtype, keys * size), out = q;
  Values mask(dtype, queries * keys), stats(DType::kFloat32, 4 * queries);
  const Reference reference = [&] {
    Doubles y(q.exact.size());
    for (int64_t row = 0; row < 2 * queries; ++row) {
      Doubles scores(causal ? std::max<int64_t>(0, row / 2 + 1 + keys - queries) : keys);
      for (size_t key = 0; key < scores.size(); ++key) {
        for (int64_t i = 0; i < size; ++i) scores[key] += 0.25 * q[row * size + i] * k[key * size + i];
        if (!causal) scores[key] = 3 * std::tanh(scores[key] / 3) + mask[row / 2 * keys + key];
      }
      const double total = log_sum_exp(scores);
      for (size_t key = 0; key < scores.size(); ++key) {
        const double probability = std::exp(scores[key] - total);
        for (int64_t i = 0; i < size; ++i) y[row * size + i] += probability * v[key * size + i];
      }
    }
    return y;
  };
  AttentionGradArgs g{};
  AttentionArgs& a = g.forward;
  a.q = heads_of(q, 2, size), a.k = heads_of(k, 1, size), a.v = heads_of(v, 1, size);
  a.out = heads_of(out, 2, size), a.stats = stats.floats();
  a.batch = 1, a.queries = queries, a.keys = keys, a.heads = 2, a.kv_heads = 1, a.head_dim = size;
  a.left = kUnlimited, a.right = causal ? 0 : kUnlimited, a.scale = 0.25;
  if (!causal) a.mask = {{mask, 0, keys, 0}, 1}, a.softcap = 3;
  cpu::run(&a);
  expect_values("attention", out, reference());

  Values incoming(dtype, q.exact.size()), dq = q, dk = k, dv = v;
  g.out_grad = heads_of(incoming, 2, size), g.q_grad = heads_of(dq, 2, size);
  g.k_grad = heads_of(dk, 1, size), g.v_grad = heads_of(dv, 1, size);
  cpu::run(&g);
  expect_gradient("attention: q", dq, q, incoming, reference);
  expect_gradient("attention: k", dk, k, incoming, reference);
  expect_gradient("attention: v", dv, v, incoming, reference);
}

void check_softmax(DType dtype, int64_t rows, int64_t width) {
  Values x(dtype, rows * width), mask(dtype, width), out = x;
  Doubles expected;
  for (int64_t row = 0; row < rows; ++row) {
    Doubles scores;
    for (int64_t i = 0; i < width; ++i) scores.push_back(2 * x[row * width + i] + mask[i]);
    const double total = log_sum_exp(scores);
    for (const double score : scores) expected.push_back(std::exp(score - total));
  }
  const SoftmaxArgs a{x, mask, out, 2, {rows, width}, {0, 1}, 2};
  cpu::run(&a);
  expect_values("softmax", out, expected);
}

void check_penalty(DType dtype) {
  Values logits(dtype, 2 * 9);
  int64_t ids[] = {0, 8, 8, -1, 3, 4, 5, 3};
  Doubles expected = logits.exact;
  for (const int i : {0, 8, 12, 13, 14}) expected[i] *= expected[i] < 0 ? 1.5 : 1 / 1.5;
  const PenaltyArgs a{logits, {ids, DType::kInt64}, 2, 9, 4, 1.5};
  cpu::run(&a);
  expect_values("penalty", logits, expected);
}

enum class Form { kPlain, kTransposed, kPacked, kInt8, kPlainInt8 };

// silu(x gate + bias) * (x up) + residual
void check_linear(DType dtype, int64_t rows, int64_t depth, int64_t width, Form form) {
  const bool int8 = form == Form::kInt8 || form == Form::kPlainInt8;
  const bool packed = form == Form::kInt8 || form == Form::kPacked, transposed = form == Form::kTransposed;
  const int64_t size = depth * (packed ? (width + kPanel - 1) / kPanel * kPanel : width);
  Values x(dtype, rows * depth), bias(dtype, width), residual(dtype, rows * width), out = residual;
  Values gate(int8 ? DType::kInt8 : dtype, size), up(gate.dtype, size);
  std::vector<float> scales(width);
  for (int64_t j = 0; j < width; ++j) scales[j] = int8 ? (1 + j % 3) / 256.f : 1;
  Doubles expected;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t j = 0; j < width; ++j) {
      double gate_sum = bias[j], up_sum = 0;
      for (int64_t i = 0; i < depth; ++i) {
        const int64_t at = packed       ? (j / kPanel * depth + i) * kPanel + j % kPanel
                           : transposed ? j * depth + i
                                        : i * width + j;
        gate_sum += x[row * depth + i] * gate[at] * scales[j];
        up_sum += x[row * depth + i] * up[at] * scales[j];
      }
      expected.push_back(activate(Activation::kSilu, gate_sum) * up_sum + residual[row * width + j]);
    }
  }
  const auto matrix = [&](Array weight) {
    const int64_t stride = packed ? depth * kPanel : transposed ? depth : width;
    const WeightFormat format = packed ? panels_of(weight.dtype) : WeightFormat::kRowMajor;
    return Matrix{weight, stride, format, transposed, int8 ? scales.data() : nullptr};
  };
  const LinearPart parts[] = {{matrix(gate), bias, width}, {matrix(up), {}, width}};
  const LinearArgs a{{x, depth}, rows, depth, parts, 2, out, width, residual, Activation::kSilu, true};
  cpu::run(&a);
  expect_values("linear", out, expected);
}

void check_cross_entropy(DType dtype, int64_t rows, int64_t depth, int64_t vocab_size) {
  Values hidden(dtype, rows * depth), weight(dtype, depth * vocab_size), losses(DType::kFloat32, rows),
      lse = losses;
  std::vector<int64_t> labels;
  for (int64_t row = 0; row < rows; ++row) labels.push_back(row == 1 ? -100 : generator() % vocab_size);
  const Reference reference = [&] {
    Doubles y;
    for (int64_t row = 0; row < rows; ++row) {
      Doubles logits(vocab_size);
      for (int64_t i = 0; i < depth * vocab_size; ++i)
        logits[i % vocab_size] += hidden[row * depth + i / vocab_size] * weight[i];
      y.push_back(row == 1 ? 0 : log_sum_exp(logits) - logits[labels[row]]);
    }
    return y;
  };
  const Array ids{labels.data(), DType::kInt64};
  CrossEntropyGradArgs g{{hidden, weight, ids, losses.floats(), lse.floats(), rows, depth, vocab_size, -100}};
  cpu::run(&g.forward);
  expect_values("cross-entropy", losses, reference());

  Values incoming(DType::kFloat32, rows), dhidden = hidden, dweight = weight;
  g.forward.losses = incoming.floats(), g.hidden_grad = dhidden, g.weight_grad = dweight;
  cpu::run(&g);
  expect_gradient("cross-entropy: hidden", dhidden, hidden, incoming, reference);
  expect_gradient("cross-entropy: weight", dweight, weight, incoming, reference);
}

void check_kernels() {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    for (const bool style : {false, true}) {
      for (const int64_t width : {1, 17, 200}) {
        check_norm(dtype, 35, width, style);
        for (int i = 1; i <= static_cast<int>(Activation::kRelu); ++i)
          check_activation(dtype, 3, width, static_cast<Activation>(i), style);
        check_rope(dtype, 2 * width + 3, 2 * width, style);
      }
      check_attention(dtype, 1, 600, 72, style);
      check_attention(dtype, 19, 11, 17, style);
      check_attention(dtype, 70, 140, 8, style);
    }
    for (const Form form : {Form::kPlain, Form::kTransposed, Form::kPacked, Form::kInt8, Form::kPlainInt8}) {
      for (const int64_t rows : {1, 3, 21}) check_linear(dtype, rows, 270, 70, form);
    }
    check_softmax(dtype, 3, 37);
    check_softmax(dtype, 5, 4500);
    check_penalty(dtype);
    check_cross_entropy(dtype, 19, 9, 210);
  }
  check_packing();
}

void check_everything() {
  check_runtime();
  for (const std::string& isa : cpu::supported_isas()) {
    cpu::cap_isa(isa);
    for (const int threads : {1, 3}) {
      setting = isa + ", " + std::to_string(threads) + " threads";
      run_on_new_threads(threads);
      check_kernels();
    }
  }
}

// Given a cap, which may be empty, it names the matrix units that then serve and checks only those.
int main(int count, char** arguments) {
  if (count == 1) {
    check_everything();
  } else {
    cpu::cap_isa(setting = arguments[1]);
    const cpu::Unit *int8 = cpu::unit_for(DType::kInt8), *bfloat16 = cpu::unit_for(DType::kBFloat16);
    std::printf("int8: %s, bfloat16: %s\n", int8 ? int8->name : "none", bfloat16 ? bfloat16->name : "none");
    run_on_new_threads(2);
    check_units();
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
