// A decoder step, in the other kernels. Each gives a token the same bits whatever else is in the batch, and
// so the step does.
#include "api/decoder.h"

#include <utility>

#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"
#include "cpu/simd/math.h"

namespace pf::cpu::PF_TARGET {
namespace {

// [tokens, width] in the activations' dtype.
class Activations {
 public:
  Activations(const DecoderStepArgs& a, int64_t tokens, int64_t width)
      : memory_(tokens * width * size_of(a.dtype)), array_{memory_.data(), a.dtype}, width_(width) {}

  operator Array() const { return array_; }
  Array row(int64_t token) const { return array_ + token * width_; }
  // The heads from number `first` on. Attention numbers lone queries by batch, and packed ones by token.
  Heads heads(int64_t first, int64_t head_dim) const {
    return {array_ + first * head_dim, width_, width_, head_dim};
  }

 private:
  const Buffer memory_;
  const Array array_;
  const int64_t width_;
};

class Step {
 public:
  explicit Step(const DecoderStepArgs& a)
      : a_(a),
        decoder_(*a.decoder),
        spec_(decoder_.spec),
        x_(a, a.tokens, decoder_.hidden),
        qkv_(a, a.tokens, decoder_.width_of(decoder_.qkv_heads())),
        rotated_(a, a.tokens, decoder_.width_of(spec_.heads + spec_.kv_heads)),
        attended_(a, a.tokens, decoder_.width_of(spec_.heads)) {}

  void embed() const {
    const int64_t hidden = decoder_.hidden;
    parallel_rows(a_.tokens, hidden, [&](int64_t begin, int64_t end) {
      const Scratch wide(round_up(hidden, kLanes));
      for (int64_t token = begin; token < end; ++token) {
        const int64_t id = a_.ids.index_at(token);
        widen(id < 0 ? given_embedding(id, 0) : decoder_.embedding + id * hidden, hidden, wide);
        const float scale = id < 0 ? 1 : id == spec_.padding_id ? 0 : spec_.embedding_scale;
        for (int64_t i = 0; scale != 1 && i < hidden; ++i) wide[i] *= scale;
        narrow(wide, hidden, x_.row(token));
      }
    });
  }

  // x += out(attention(norm(x)));  x += mlp(norm(x))
  void run(const Decoder::Layer& layer) const {
    linear_forward(layer.qkv.on(a_.tokens, x_, qkv_, {}, &layer.attention_norm));
    rotate(layer);
    attend(layer);
    add_branch(layer.attention_out_norm, [&](Array out, Array residual) {
      linear_forward(layer.out.on(a_.tokens, attended_, out, residual));
    });
    add_branch(layer.mlp_out_norm, [&](Array out, Array residual) { feed_forward(layer, out, residual); });
  }

  // Qwen3-VL adds features of its tower to an image's tokens after each of the first layers.
  void add_plane(int64_t plane) const {
    for (int64_t token = 0; plane < a_.planes && token < a_.tokens; ++token) {
      if (const int64_t id = a_.ids.index_at(token); id < 0) add_row(given_embedding(id, plane), token);
    }
  }

  void write_logits() const {
    const int64_t rows = a_.wanted;
    if (rows == 0) return;
    const Activations last(a_, rows, decoder_.hidden);
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(last.row(row).data, x_.row(a_.wanted_tokens.index_at(row)).data,
                  decoder_.hidden * size_of(a_.dtype));
    }
    linear_forward(decoder_.head.on(rows, last, a_.logits, {}, &decoder_.norm));
    if (spec_.logit_softcap > 0) cap_logits(rows * decoder_.head.width());
  }

 private:
  Array given_embedding(int64_t id, int64_t plane) const {
    return a_.embeddings + ((-1 - id) * a_.planes + plane) * decoder_.hidden;
  }

  void add_row(Array row, int64_t token) const {
    const MixedRow x(x_.row(token)), more(row);
    for_each_vector(decoder_.hidden, [&](int64_t i, auto lanes) PF_LAMBDA {
      x.store(i, x.load(i, lanes) + more.load(i, lanes), lanes);
    });
  }

  void normalise(NormArgs norm, Array x, Array out) const {
    norm.x = x;
    norm.out = out;
    norm.rows = a_.tokens;
    norm_forward(norm);
  }

  // x += norm(branch), if `norm` has a weight. branch(out, residual) may be given x for both.
  template <class Branch>
  void add_branch(const NormArgs& norm, const Branch& branch) const {
    if (!norm.weight) return branch(x_, x_);
    const Activations result(a_, a_.tokens, decoder_.hidden), normed(a_, a_.tokens, decoder_.hidden);
    branch(result, Array{});
    normalise(norm, result, normed);
    parallel_rows(a_.tokens, decoder_.hidden, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) add_row(normed.row(token), token);
    });
  }

  void feed_forward(const Decoder::Layer& layer, Array out, Array residual) const {
    const Activations normed(a_, layer.mixtures.empty() ? 0 : a_.tokens, decoder_.hidden);
    if (!layer.mixtures.empty()) normalise(layer.mlp_norm, x_, normed);
    if (layer.gate_up) {
      LinearArgs mlp = layer.gate_up.on(a_.tokens, x_, {}, {}, &layer.mlp_norm);
      const LinearArgs down = layer.down.on(a_.tokens, {}, out, std::exchange(residual, out));
      mlp.next = &down;
      linear_forward(mlp);
    }
    for (size_t type = 0; type < layer.mixtures.size(); ++type)
      mix(layer, type, normed, out, std::exchange(residual, out));
  }

  void mix(const Decoder::Layer& layer, int64_t type, Array x, Array out, Array residual) const {
    const Decoder::Mixture& mixture = layer.mixtures[type];
    RouteArgs route = mixture.route;
    const Scratch logits(a_.tokens * route.experts), weights(a_.tokens * route.top_k);
    std::vector<int64_t> chosen(a_.tokens * route.top_k);
    route.logits = floats(logits);
    route.weights = floats(weights);
    route.chosen = chosen.data();
    route.tokens = a_.tokens;
    linear_forward(mixture.router.on(a_.tokens, x, route.logits));
    route_tokens(route);
    for (int64_t token = 0; layer.mixtures.size() > 1 && token < a_.tokens; ++token) {
      if ((a_.token_types ? a_.token_types.index_at(token) : 0) != type)
        std::fill_n(route.chosen + token * route.top_k, route.top_k, -1);
    }
    mix_experts({x,
                 route.weights,
                 {route.chosen, DType::kInt64},
                 residual,
                 out,
                 a_.tokens,
                 route.top_k,
                 decoder_.hidden,
                 &mixture.experts});
  }

  void cap_logits(int64_t count) const {
    const float cap = spec_.logit_softcap;
    parallel_rows(count, kExpWork, [&](int64_t begin, int64_t end) {
      const MixedRow logits(a_.logits + begin);
      for_each_vector(end - begin, [&](int64_t i, auto lanes) PF_LAMBDA {
        logits.store(i, cap * tanh(logits.load(i, lanes) / cap), lanes);
      });
    });
  }

  // qkv_ has `groups()` runs of [q | k | v]. rotated_ gets all of q, and then all of k.
  int64_t groups() const { return spec_.grouped_qkv ? spec_.kv_heads : 1; }
  int64_t group_stride() const { return decoder_.width_of(decoder_.qkv_heads() / groups()); }

  RopeStream rotation_of(int64_t first_head, int64_t heads, const DecoderStepArgs::Tables& tables,
                         const HeadNorm& norm) const {
    RopeStream s{};
    s.source = qkv_.heads(first_head / groups(), spec_.head_dim);
    s.target = rotated_.heads(first_head, spec_.head_dim);
    s.groups = groups();
    s.heads = heads / groups();
    s.source_group_stride = group_stride();
    s.target_group_stride = decoder_.width_of(s.heads);
    s.norm = norm;
    s.cos = tables.cos;
    s.sin = tables.sin;
    s.width = s.table_row_stride = tables.width;
    s.table_rows = a_.tokens;
    return s;
  }

  void rotate(const Decoder::Layer& layer) const {
    const auto& tables = layer.window < kUnlimited ? a_.window_tables : a_.tables;
    RopeArgs rope{{rotation_of(0, spec_.heads, tables, layer.q_norm),
                   rotation_of(spec_.heads, spec_.kv_heads, tables, layer.k_norm)},
                  2};
    rope.batch = 1;
    rope.tokens = a_.tokens;
    rope.head_dim = spec_.head_dim;
    rope.interleaved = spec_.interleaved;
    rope_rotate(rope);
  }

  void attend(const Decoder::Layer& layer) const {
    const int64_t head_dim = spec_.head_dim;
    AttentionArgs attention = a_.attention;
    attention.q = rotated_.heads(0, head_dim);
    attention.k.base = layer.k_pages;
    attention.v.base = layer.v_pages;
    attention.out = attended_.heads(0, head_dim);
    attention.left = layer.window;
    Heads v = qkv_.heads((spec_.heads + spec_.kv_heads) / groups(), head_dim);
    if (spec_.grouped_qkv) v.head_stride = group_stride();
    paged_write({rotated_.heads(spec_.heads, head_dim), v, attention.k, attention.v, a_.slots, a_.tokens,
                 spec_.kv_heads, head_dim, attention.paging.page_size});
    attention_forward(attention);
  }

  const DecoderStepArgs& a_;
  const Decoder& decoder_;
  const DecoderSpec& spec_;
  const Activations x_, qkv_, rotated_, attended_;
};

}  // namespace

void decoder_step(const DecoderStepArgs& a) {
  if (a.tokens == 0) return;
  const Step step(a);
  step.embed();
  int64_t plane = 0;
  for (const Decoder::Layer& layer : a.decoder->layers) {
    step.run(layer);
    step.add_plane(++plane);
  }
  step.write_logits();
}

}  // namespace pf::cpu::PF_TARGET
