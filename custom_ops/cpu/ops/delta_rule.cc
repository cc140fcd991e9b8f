// The gated delta rule. A task is one head of one sequence, whose state stays in that thread's cache.
#include "api/delta_rule.h"

#include "cpu/ops/delta_rule/backward.h"
#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"
#include "cpu/simd/subnormals.h"

namespace pf::cpu::PF_TARGET {
namespace {

using namespace delta_rule;

template <class T>
T* state_of(const DeltaRuleArgs& a, T* states, int64_t sequence, int64_t head) {
  return states ? states + (sequence * a.heads + head) * a.state_size() : nullptr;
}

// One token. The state is read from memory once, for S^T k and S^T q together, and then found in the cache.
void step(const DeltaRuleArgs& a, int64_t row, int64_t head, const float* state, float* new_state) {
  const int64_t at = row * a.heads + head, key_head = head / (a.heads / a.key_heads), width = a.value_dim;
  const OwnRows keys(2, round_up(a.key_dim, kLanes)), values(3, width);
  float *const k = keys[0], *const q = keys[1], *const out = values[1], *const u = values[2];
  read_key(a, a.k, row, key_head, 1, k);
  read_key(a, a.q, row, key_head, a.scale, q);
  read_row(a.v + at * width, width, u);
  const float decay = std::exp(read_scalar(a.g + at));
  multiply(keys.left(), {state, width}, values.replaced(), 2, width, a.key_dim);
  add_scaled_row(values[0], -decay, width, u);
  scale_row(u, read_scalar(a.beta + at), width, u);
  for (int64_t i = 0; i < a.key_dim; ++i, state += width, new_state += width) {
    const float key = k[i];
    for (int64_t j = 0; j < width; j += kLanes)
      store(new_state + j, load(state + j) * decay + key * load(u + j));
  }
  scale_row(out, decay, width, out);
  add_scaled_row(u, dot(q, k, keys.stride), width, out);
  write_row(out, width, a.out + at * width);
}

void forward_task(const DeltaRuleArgs& a, int64_t sequence, int64_t head) {
  const FlushSubnormals flush;
  const int64_t begin = a.sequences.begin(sequence), length = a.sequences.length(sequence);
  const float* const given = state_of(a, a.state, sequence, head);
  float* const new_state = state_of(a, a.new_state, sequence, head);
  if (length == 1 && given && a.value_dim % kLanes == 0) return step(a, begin, head, given, new_state);

  Chunk c(a);
  const OwnRows state(c.key_width, c.value_width), out(kChunk, c.value_width);
  read_state(a, given, state);
  for (int64_t t = 0; t < length; t += kChunk) {
    stop_if_interrupted();
    c.solve(head, begin + t, length - t, state);
    c.read_queries(head);
    for (int64_t i = 0; i < c.tokens; ++i) scale_row(c.q[i], c.from_start[i], c.key_width, c.q[i]);
    product(c.q.left(), state, out.replaced(), c.tokens, c.value_width, c.key_width);
    product(c.weights.left(), c.u, out.added_to(), c.tokens, c.value_width, c.tokens);
    for (int64_t i = 0; i < c.tokens; ++i) write_row(out[i], a.value_dim, c.value_row(a.out, head, i));
    c.advance(state, state);
  }
  write_state(a, state, new_state);
}

// From the gradients of one head of q or k as the rule reads it, to those of the input.
void write_key_grads(const DeltaRuleArgs& a, Array heads, int64_t sequence, int64_t key_head, float scale,
                     const Rows& sums, Array grads) {
  const Scratch unit(sums.stride);
  for (int64_t t = 0; t < a.sequences.length(sequence); ++t) {
    const int64_t row = a.sequences.begin(sequence) + t;
    const float inverse = a.normalize_qk ? read_key(a, heads, row, key_head, 1, unit) : 1;
    if (a.normalize_qk) add_scaled_row(unit, -dot(unit, sums[t], sums.stride), sums.stride, sums[t]);
    scale_row(sums[t], scale * inverse, sums.stride, sums[t]);
    write_row(sums[t], a.key_dim, grads + (row * a.key_heads + key_head) * a.key_dim);
  }
}

// All the heads that share a key head. Forward kept nothing, so each chunk's state is computed again first.
void backward_task(const DeltaRuleGradArgs& grad, int64_t sequence, int64_t key_head) {
  const FlushSubnormals flush;
  const DeltaRuleArgs& a = grad.forward;
  const int64_t begin = a.sequences.begin(sequence), length = a.sequences.length(sequence);
  const int64_t chunks = ceil_div(length, kChunk), group = a.heads / a.key_heads;
  Chunk c(a);
  ChunkGradients gradients(grad, c);
  const OwnRows states(std::max<int64_t>(chunks, 1) * c.key_width, c.value_width);
  const OwnRows state_grad(c.key_width, c.value_width), key_grads(2 * chunks * kChunk, c.key_width);
  const Rows q_grad = key_grads, k_grad = key_grads.from(chunks * kChunk);
  const auto state_before = [&](int64_t chunk) { return states.from(chunk * c.key_width); };
  std::fill(key_grads[0], key_grads[2 * chunks * kChunk], 0.f);

  for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
    const auto solve = [&](int64_t i) {
      stop_if_interrupted();
      c.solve(head, begin + i * kChunk, length - i * kChunk, state_before(i));
    };
    read_state(a, state_of(a, a.state, sequence, head), states);
    for (int64_t i = 0; i + 1 < chunks; ++i) {
      solve(i);
      c.advance(state_before(i), state_before(i + 1));
    }
    read_state(a, state_of(a, a.new_state, sequence, head), state_grad);
    for (int64_t i = chunks - 1; i >= 0; --i) {
      solve(i);
      c.read_queries(head);
      gradients.pass_back(head, state_before(i), state_grad, q_grad.from(i * kChunk),
                          k_grad.from(i * kChunk));
    }
    if (grad.state_grad) write_state(a, state_grad, state_of(a, grad.state_grad, sequence, head));
  }
  write_key_grads(a, a.q, sequence, key_head, a.scale, q_grad, grad.q_grad);
  write_key_grads(a, a.k, sequence, key_head, 1, k_grad, grad.k_grad);
}

void zero_padding(const DeltaRuleArgs& a, Array tokens, int64_t width) {
  const int64_t used = a.sequences.used_rows();
  fill_zeros(tokens + used * width, (a.sequences.rows - used) * width);
}

int threads_of(const DeltaRuleArgs& a) {
  return threads_for(static_cast<double>(a.sequences.rows) * a.heads * a.state_size());
}

}  // namespace

void delta_rule_forward(const DeltaRuleArgs& a) {
  parallel_for(a.sequences.count * a.heads, threads_of(a),
               [&](int64_t task) { forward_task(a, task / a.heads, task % a.heads); });
  zero_padding(a, a.out, a.heads * a.value_dim);
}

void delta_rule_backward(const DeltaRuleGradArgs& grad) {
  const DeltaRuleArgs& a = grad.forward;
  parallel_for(a.sequences.count * a.key_heads, threads_of(a),
               [&](int64_t task) { backward_task(grad, task / a.key_heads, task % a.key_heads); });
  for (const Array& keys : {grad.q_grad, grad.k_grad}) zero_padding(a, keys, a.key_heads * a.key_dim);
  for (const Array& gates : {grad.g_grad, grad.beta_grad}) zero_padding(a, gates, a.heads);
  zero_padding(a, grad.v_grad, a.heads * a.value_dim);
}

}  // namespace pf::cpu::PF_TARGET
