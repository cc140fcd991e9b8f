// A decoder step, in the other kernels. Each gives a token the same bits whatever else is in the batch, and
// so the step does.
#include "api/decoder.h"

#include "api/rotation.h"
#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"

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
        widen(id < 0 ? a_.embeddings + (-1 - id) * hidden : decoder_.embedding + id * hidden, hidden, wide);
        if (id >= 0 && id == spec_.padding_id) std::fill_n(wide + 0, hidden, 0.f);
        narrow(wide, hidden, x_.row(token));
      }
    });
  }

  // x += out(attention(norm(x)));  x += down(swiglu(norm(x)))
  void run(const Decoder::Layer& layer) const {
    linear_forward(layer.qkv.on(a_.tokens, x_, qkv_));
    rotate();
    attend(layer);
    linear_forward(layer.out.on(a_.tokens, attended_, x_, x_));
    LinearArgs mlp = layer.gate_up.on(a_.tokens, x_, {});
    const LinearArgs down = layer.down.on(a_.tokens, {}, x_, x_);
    mlp.next = &down;
    linear_forward(mlp);
  }

  void sample() const {
    const int64_t rows = a_.sample.rows;
    if (rows == 0) return;
    const Activations last(a_, rows, decoder_.hidden);
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(last.row(row).data, x_.row(a_.sampled.index_at(row)).data,
                  decoder_.hidden * size_of(a_.dtype));
    }
    linear_forward(decoder_.head.on(rows, last, a_.sample.logits));
    for (const PenaltyArgs& penalty : a_.penalties) penalize_repeats(penalty);
    sample_tokens(a_.sample);
  }

 private:
  // qkv_ has `groups()` runs of [q | k | v]. rotated_ gets all of q, and then all of k.
  int64_t groups() const { return spec_.grouped_qkv ? spec_.kv_heads : 1; }
  int64_t group_stride() const { return decoder_.width_of(decoder_.qkv_heads() / groups()); }

  RopeStream rotation_of(int64_t first_head, int64_t heads) const {
    RopeStream s{};
    s.source = qkv_.heads(first_head / groups(), spec_.head_dim);
    s.target = rotated_.heads(first_head, spec_.head_dim);
    s.groups = groups();
    s.heads = heads / groups();
    s.source_group_stride = group_stride();
    s.target_group_stride = decoder_.width_of(s.heads);
    s.cos = a_.cos;
    s.sin = a_.sin;
    s.width = s.table_row_stride = a_.rotary_width;
    s.table_rows = a_.tokens;
    return s;
  }

  void rotate() const {
    RopeArgs rope{{rotation_of(0, spec_.heads), rotation_of(spec_.heads, spec_.kv_heads)}, 2};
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
  for (const Decoder::Layer& layer : a.decoder->layers) step.run(layer);
  step.sample();
}

}  // namespace pf::cpu::PF_TARGET
