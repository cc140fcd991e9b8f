// The vendors' custom ops under their real names and signatures. Each refuses what its contract
// rules out and reproduces its quirks, so that a wrong adapter fails.

#include <cstdlib>
#include <string>

#include "arithmetic.h"
#include "paddle/extension.h"
#include "paddle/phi/core/dense_tensor.h"

namespace simulated {
namespace {

using paddle::DataType;
using paddle::Tensor;
using Tensors = std::vector<Tensor>;
using Optional = paddle::optional<Tensor>;
using Ints = std::vector<int64_t>;
using Names = std::vector<std::string>;

Values Read(const Tensor& x) {
  PD_CHECK(x.is_custom_device(), "an input is not on the device");
  PD_CHECK(x.numel() > 0, "an input is empty");
  const Tensor host = x.copy_to(phi::CPUPlace(), true).cast(DataType::FLOAT64);
  return {host.data<double>(), host.data<double>() + host.numel()};
}

Tensor Make(const Values& values, const Ints& shape, DataType dtype, const phi::Place& place) {
  Tensor host = paddle::empty(shape, DataType::FLOAT64, phi::CPUPlace());
  // Paddle's CPU cast to float16 is wrong for some values that should become 0.
  const double least = dtype == DataType::FLOAT16 ? 1e-12 : 0;
  std::transform(values.begin(), values.end(), host.data<double>(),
                 [least](double x) { return std::abs(x) < least ? 0 : x; });
  return host.cast(dtype).copy_to(place, true);
}

Tensor Like(const Tensor& x, const Values& values) { return Make(values, x.shape(), x.dtype(), x.place()); }

void CheckDtype(const Tensor& x, std::vector<DataType> supported) {
  PD_CHECK(std::count(supported.begin(), supported.end(), x.dtype()), "unsupported dtype ", x.dtype());
}

// Only the NPU has bfloat16.
void CheckFloat(const Tensor& x) {
  const bool npu = x.place().GetDeviceType() == "npu";
  CheckDtype(x, {DataType::FLOAT32, DataType::FLOAT16, npu ? DataType::BFLOAT16 : DataType::FLOAT16});
}

// ---- RoPE

Tensor Turn(const Tensor& x, const Tensor& cos, const Tensor& sin, bool backward) {
  CheckFloat(x);
  PD_CHECK(x.shape().size() == 4 && x.shape()[3] % 2 == 0, "query must be [B, S, H, even D]");
  PD_CHECK(cos.dtype() == x.dtype() && sin.dtype() == x.dtype(), "tables must have the query's dtype");
  const int64_t length = x.shape()[1], heads = x.shape()[2], size = x.shape()[3];
  const bool npu = x.place().GetDeviceType() == "npu";
  PD_CHECK(!npu || size % 64 == 0, "the head size must be a multiple of 64");
  for (const Tensor& table : {cos, sin}) {
    const bool flat = !npu && table.shape() == Ints{length, size};
    PD_CHECK(flat || table.shape() == Ints({1, length, 1, size}), "tables must be [1, S, 1, D]");
    // Quirk: the MLU reshapes the caller's tables.
    if (!npu) static_cast<phi::DenseTensor*>(table.impl().get())->Resize({length, size});
  }
  const Values c = Read(cos), s = Read(sin);
  return Like(x, Rotate(Read(x), size, [&](int64_t head, int64_t channel) {
                const int64_t entry = head / heads % length * size + channel;
                const int64_t partner = entry - channel + (channel + size / 2) % size;
                return std::pair(c[entry], backward ? -s[partner] : s[entry]);
              }));
}

Tensors Rope(const Tensor& query, const Tensor& cos, const Tensor& sin) {
  return {Turn(query, cos, sin, false)};
}

// The true gradient, for any tables.
Tensors RopeGrad(const Tensor& cos, const Tensor& sin, const Tensor& grad) {
  return {Turn(grad, cos, sin, true)};
}

Tensors RopeGcu(const Tensor& query, const Tensor& key, const Tensor& table, const Tensor& positions,
                bool is_neox) {
  PD_CHECK(is_neox, "only half-split rotation is known to work");
  PD_CHECK(query.shape().size() == 4 && key.shape().size() == 4, "query and key must be [B, S, H, D]");
  PD_CHECK(query.data() != key.data(), "query and key are both overwritten, so they must be distinct");
  const int64_t size = query.shape()[3];
  PD_CHECK(table.shape().size() == 2 && table.shape()[1] == size, "the table must be [N, D]");
  CheckDtype(positions, {DataType::INT32, DataType::INT64});
  const Values rows = Read(table), ids = Read(positions);
  for (double id : ids) PD_CHECK(0 <= id && id < table.shape()[0], "a position is outside the table");
  for (Tensor x : {query, key}) {
    CheckFloat(x);
    PD_CHECK(x.dtype() == table.dtype(), "the table must have the query's dtype");
    PD_CHECK(positions.shape() == Ints({x.shape()[0], x.shape()[1]}), "positions must be [B, S]");
    const int64_t heads = x.shape()[2];
    const Tensor turned = Like(x, Rotate(Read(x), size, [&](int64_t head, int64_t channel) {
                                 const int64_t entry = ids[head / heads] * size + channel % (size / 2);
                                 return std::pair(rows[entry], rows[entry + size / 2]);
                               }));
    std::memcpy(x.data(), turned.data(), x.numel() * phi::SizeOf(x.dtype()));  // Quirk: in place.
  }
  return {query, key};
}

Tensors SizedRopeGcu(const Tensor& query, const Tensor& key, const Tensor& table, const Tensor& positions,
                     bool is_neox, int64_t head_size) {
  PD_CHECK(head_size == query.shape().back(), "head_size must be the query's");
  return RopeGcu(query, key, table, positions, is_neox);
}

// ---- RMSNorm

// Quirk: the MLU keeps the RMS itself for backward, and the others its inverse.
Values InvertedOnMlu(const Tensor& x, Values statistics) {
  if (x.place().GetDeviceType() == "mlu")
    for (double& value : statistics) value = 1 / value;
  return statistics;
}

// Quirk: the NPU rounds to x's dtype before it multiplies by gamma, as its plugin's tests expect. Newer CANN
// kernels round only the result.
Values Normalised(const Tensor& x, const Values& rstd) {
  const Values exact = ScaleRows(Read(x), rstd);
  return x.place().GetDeviceType() == "npu" ? Read(Like(x, exact)) : exact;
}

Tensors Norm(const Tensor& x, const Tensor& gamma, float epsilon) {
  CheckFloat(x);
  CheckFloat(gamma);
  Ints rows = x.shape();
  PD_CHECK(!rows.empty() && gamma.shape() == Ints{rows.back()}, "gamma must match the last axis");
  rows.back() = 1;
  const Values rstd = InverseRms(Read(x), gamma.numel(), epsilon);
  // Quirk: the result has gamma's dtype.
  return {Make(ScaleColumns(Normalised(x, rstd), Read(gamma)), x.shape(), gamma.dtype(), x.place()),
          Make(InvertedOnMlu(x, rstd), rows, DataType::FLOAT32, x.place())};
}

Tensors NormGrad(const Tensor& x, const Tensor& gamma, const Tensor& kept, const Tensor& grad, float) {
  const Values rstd = InvertedOnMlu(x, Read(kept));
  const auto [dx, dgamma] = RmsNormGrad(Read(x), Read(gamma), rstd, Normalised(x, rstd), Read(grad));
  // Quirk: gamma's gradient does not have gamma's dtype.
  const DataType dtype = x.place().GetDeviceType() == "npu" ? DataType::FLOAT32 : x.dtype();
  return {Like(x, dx), Make(dgamma, gamma.shape(), dtype, x.place())};
}

Tensors NormGcu(const Tensor& x, const Tensor& weight, float epsilon) {
  PD_CHECK(x.shape().size() == 2 || x.shape().size() == 3, "x must have rank 2 or 3");
  return {Norm(x, weight, epsilon)[0]};
}

// ---- Attention

// Empty `q_ends` means a dense [B, S, H, D] batch.
Attention Problem(const Tensor& q, const Tensor& k, const Tensor& v, Ints q_ends, Ints k_ends) {
  const size_t rank = q_ends.empty() ? 4 : 3;
  PD_CHECK(q.shape().size() == rank && k.shape().size() == rank && k.shape() == v.shape(), "bad shapes");
  PD_CHECK(k.dtype() == q.dtype() && v.dtype() == q.dtype(), "query, key and value differ in dtype");
  const int64_t heads = q.shape()[rank - 2], kv_heads = k.shape()[rank - 2], size = q.shape()[rank - 1];
  PD_CHECK(heads % kv_heads == 0 && k.shape()[rank - 1] == size, "bad heads");
  for (int64_t b = 1; rank == 4 && b <= q.shape()[0]; ++b) {
    q_ends.push_back(b * q.shape()[1]);
    k_ends.push_back(b * k.shape()[1]);
  }
  PD_CHECK(q_ends.size() == k_ends.size(), "the offsets differ in number");
  for (const auto& [ends, x] : {std::pair(q_ends, q), std::pair(k_ends, k)}) {
    const bool rising = std::adjacent_find(ends.begin(), ends.end(), std::greater_equal()) == ends.end();
    PD_CHECK(ends[0] > 0 && rising, "offsets must be rising ends, with no leading 0");
    PD_CHECK(rank == 4 || ends.back() <= x.shape()[0], "an offset is outside the tensor");
  }
  return {Read(q), Read(k), Read(v), heads, kv_heads, size, q_ends, k_ends, [](auto...) { return 0.0; }};
}

int64_t Longest(Ints ends) {
  std::adjacent_difference(ends.begin(), ends.end(), ends.begin());
  return *std::max_element(ends.begin(), ends.end());
}

// Looks up a mask of [B, 1, S, K]. An NPU's may also be [B, H, S, K], or [S, K] for every sequence. Packed
// sequences take only that last form, of the longest lengths, and each reads its top-left corner.
auto MaskReader(const Tensor& mask, const Attention& problem, bool packed) {
  const Ints shape = mask.shape();
  const int64_t batch = problem.q_ends.size(), rows = Longest(problem.q_ends), keys = Longest(problem.k_ends);
  const bool npu = mask.place().GetDeviceType() == "npu", shared = npu && shape == Ints{rows, keys};
  const int64_t heads = npu && shape.size() == 4 && shape[1] != 1 ? problem.heads : 1;
  PD_CHECK(shared || (!packed && shape == Ints({batch, heads, rows, keys})), "bad mask shape");
  return [=, values = Read(mask)](int64_t b, int64_t h, int64_t i, int64_t j) {
    const int64_t matrix = shared ? 0 : b * heads + (heads > 1 ? h : 0);
    return values[(matrix * rows + i) * keys + j];
  };
}

// The forward result if `grad` is null, else the gradients.
Tensors AttendNpu(const Tensor& q, const Tensor& k, const Tensor& v, const Optional& mask, const Tensor* grad,
                  const Ints& q_ends, const Ints& k_ends, float dropout, bool causal, bool is_test,
                  bool is_triangle, bool is_varlen) {
  CheckDtype(q, {DataType::FLOAT16, DataType::BFLOAT16});
  PD_CHECK(dropout == 0, "dropout would be applied in backward only");
  PD_CHECK(!(grad && is_test), "backward needs is_test=False");
  PD_CHECK(is_varlen != q_ends.empty(), "offsets go with is_varlen");
  Attention problem = Problem(q, k, v, q_ends, k_ends);
  if (causal) {  // Quirks: the mask is discarded, and the triangle is aligned top-left.
    PD_CHECK(is_varlen || q.shape()[1] == k.shape()[1],
             "a dense batch's causal mask is built from the query length alone");
    problem.bias = [](int64_t, int64_t, int64_t i, int64_t j) { return j > i ? -INFINITY : 0.0; };
  } else if (mask) {  // Quirks: True blocks, and `is_triangle` hides all that is ahead.
    CheckDtype(*mask, {DataType::BOOL});
    problem.bias = [is_triangle, blocked = MaskReader(*mask, problem, is_varlen)](auto b, auto h, auto i,
                                                                                  auto j) {
      return blocked(b, h, i, j) || (is_triangle && j > i) ? -INFINITY : 0.0;
    };
  }
  if (grad) {
    const auto [dq, dk, dv] = problem.Backward(Read(*grad));
    return {Like(q, dq), Like(k, dk), Like(v, dv)};
  }
  Tensors outputs{Like(q, problem.Forward())};
  while (outputs.size() < 7) outputs.push_back(Make({NAN}, {1}, DataType::FLOAT32, q.place()));
  return outputs;
}

Ints Ends(const Optional& offsets) {
  if (!offsets) return {};
  CheckDtype(*offsets, {DataType::INT32});
  const Values ends = Read(*offsets);
  return {ends.begin(), ends.end()};
}

// Forward and backward take the same arguments, but for the gradient: `Grad` is Tensor or nothing.
template <typename... Grad>
struct Npu {
  static const Tensor* Pointer(const Grad&... grad) {
    return (static_cast<const Tensor*>(nullptr), ..., &grad);
  }

  static Tensors A(const Grad&... grad, const Tensor& q, const Tensor& k, const Tensor& v, const Optional&,
                   const Optional& mask, float dropout, bool causal, bool, bool is_test, bool is_triangle) {
    return AttendNpu(q, k, v, mask, Pointer(grad...), {}, {}, dropout, causal, is_test, is_triangle, false);
  }

  static Tensors B(const Grad&... grad, const Tensor& q, const Tensor& k, const Tensor& v, const Optional&,
                   const Optional& mask, const Ints& q_ends, const Ints& k_ends, float dropout, bool causal,
                   bool, bool is_test, bool is_triangle, bool is_varlen) {
    return AttendNpu(q, k, v, mask, Pointer(grad...), q_ends, k_ends, dropout, causal, is_test, is_triangle,
                     is_varlen);
  }

  static Tensors C(const Grad&... grad, const Tensor& q, const Tensor& k, const Tensor& v, const Optional&,
                   const Optional& mask, const Optional& q_ends, const Optional& k_ends, float dropout,
                   bool causal, bool, bool is_test, bool is_triangle, bool is_varlen) {
    return AttendNpu(q, k, v, mask, Pointer(grad...), Ends(q_ends), Ends(k_ends), dropout, causal, is_test,
                     is_triangle, is_varlen);
  }
};

// Quirk: `causal` is ignored.
Tensors AttendGcu(const Tensor& q, const Tensor& k, const Tensor& v, const Optional& mask, float dropout,
                  bool /*causal*/, bool is_test) {
  CheckDtype(q, {DataType::FLOAT16});
  PD_CHECK(is_test && dropout == 0, "inference only");
  PD_CHECK(mask && mask->dtype() == q.dtype(), "an additive mask in the query's dtype is required");
  Attention problem = Problem(q, k, v, {}, {});
  PD_CHECK(problem.heads == problem.kv_heads, "grouped heads are not known to work");
  problem.bias = MaskReader(*mask, problem, false);
  return {Like(q, problem.Forward())};
}

// ---- Registration

void Register(std::string name, Names inputs, Names attrs, Names outputs, paddle::KernelFunc kernel,
              bool gradient = false) {
  const char* missing = std::getenv("SIMULATED_MISSING_OP");
  if (missing && name == missing) return;
  paddle::OpMetaInfoBuilder(std::move(name), gradient)
      .Inputs(std::move(inputs))
      .Outputs(std::move(outputs))
      .Attrs(std::move(attrs))
      .SetKernelFn(kernel);
}

void RegisterRopeAndNorm(const std::string& norm) {
  using paddle::Grad;
  Register("fused_rope", {"query", "cos", "sin"}, {}, {"query_out"}, PD_KERNEL(Rope));
  Register("fused_rope", {"cos", "sin", Grad("query_out")}, {}, {Grad("query")}, PD_KERNEL(RopeGrad), true);
  Register(norm, {"x", "gamma"}, {"epsilon: float"}, {"y", "rstd"}, PD_KERNEL(Norm));
  Register(norm, {"x", "gamma", "rstd", Grad("y")}, {"epsilon: float"}, {Grad("x"), Grad("gamma")},
           PD_KERNEL(NormGrad), true);
}

// Forms A, B and C are the plugin's three generations; any other letter is one that nobody knows.
void RegisterNpuAttention(char form) {
  using paddle::Grad;
  Names inputs{"query", "key", "value", paddle::Optional("fixed_seed_offset"), paddle::Optional("attn_mask")};
  Names attrs{"dropout: float", "causal: bool", "return_softmax: bool", "is_test: bool",
              "is_triangle_upper_mask: bool"};
  paddle::KernelFunc forward = PD_KERNEL(Npu<>::A), backward = PD_KERNEL(Npu<Tensor>::A);
  if (form != 'A') attrs.push_back("is_varlen: bool");
  if (form == 'B') {
    attrs.insert(attrs.begin(),
                 {"actual_seq_q_len: std::vector<int64_t>", "actual_seq_kv_len: std::vector<int64_t>"});
    forward = PD_KERNEL(Npu<>::B), backward = PD_KERNEL(Npu<Tensor>::B);
  } else if (form != 'A') {
    inputs.push_back(paddle::Optional("actual_seq_q_len"));
    inputs.push_back(paddle::Optional("actual_seq_kv_len"));
    forward = PD_KERNEL(Npu<>::C), backward = PD_KERNEL(Npu<Tensor>::C);
    if (form != 'C') attrs.push_back("window: int");
  }
  Register("flash_attention_npu", inputs, attrs,
           {"attention_score", "softmax_max", "softmax_sum", "softmax_out", "seed", "offset", "numel"},
           forward);
  inputs.insert(inputs.begin(), Grad("attention_score"));
  Register("flash_attention_npu", inputs, attrs, {Grad("query"), Grad("key"), Grad("value")}, backward, true);
}

void RegisterGcu() {
  const bool old = std::getenv("SIMULATED_OLD_GCU_ROPE");
  Register("fused_rotary_embedding_gcu", {"query", "key", "cos_sin_table", "positions"},
           old ? Names{"is_neox: bool"} : Names{"is_neox: bool", "head_size: int64_t"},
           {"query_out", "key_out"}, old ? PD_KERNEL(RopeGcu) : PD_KERNEL(SizedRopeGcu));
  Register("rms_norm_gcu", {"x", "weight"}, {"epsilon: float"}, {"out"}, PD_KERNEL(NormGcu));
  Register("fused_sdp_flash_attention_gcu", {"query", "key", "value", paddle::Optional("attn_mask")},
           {"dropout: float", "causal: bool", "is_test: bool"}, {"attention_out"}, PD_KERNEL(AttendGcu));
}

}  // namespace
}  // namespace simulated

void RegisterVendorOps(const std::string& device) {
  const char* form = std::getenv("SIMULATED_NPU_ATTENTION");
  if (device == "npu" || device == "mlu") simulated::RegisterRopeAndNorm("rms_norm_" + device);
  if (device == "npu") simulated::RegisterNpuAttention(form ? *form : 'C');
  if (device == "gcu") simulated::RegisterGcu();
}
