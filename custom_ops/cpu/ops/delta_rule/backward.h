// The gated delta rule's gradients, one chunk at a time from the last. chunk.h has the names.
#pragma once

#include "cpu/ops/delta_rule/chunk.h"

namespace pf::cpu::PF_TARGET::delta_rule {

class ChunkGradients {
 public:
  ChunkGradients(const DeltaRuleGradArgs& grad, const Chunk& chunk) : grad_(grad), c_(chunk) {}

  // `state_grad` goes from that of the state after the chunk to that of `state`, before it. The gradients of
  // the normalised, scaled q and k are added to their rows; the others are written to the call's outputs.
  void pass_back(int64_t head, const Rows& state, const Rows& state_grad, const Rows& q_grad,
                 const Rows& k_grad) {
    for (int64_t i = 0; i < c_.tokens; ++i)
      read_row(c_.value_row(c_.a.out, head, i), c_.a.value_dim, out_grad_[i]);
    std::fill(out_grad_[c_.tokens], out_grad_[c_.rows], 0.f);
    through_values(head, state_grad);
    through_products(q_grad, k_grad);
    through_state(state, state_grad, q_grad, k_grad);
    write_gate_grads(head, c_.from_start[c_.rows - 1] * dot(state.data, state_grad.data, keys_ * values_));
    step_back(state_grad);
  }

 private:
  // u's gradient, and by back substitution r's, which is v's too.
  void through_values(int64_t head, const Rows& state_grad) {
    const int64_t rows = c_.rows;
    product(c_.k.left(), state_grad, r_grad_.replaced(), rows, values_, keys_);
    for (int64_t i = 0; i < rows; ++i) scale_row(r_grad_[i], c_.to_end()[i], values_, r_grad_[i]);
    product(c_.weights.left_transposed(), out_grad_, r_grad_.added_to(), rows, values_, rows);
    for (int64_t i = rows - 1; i >= 0; --i) {
      const MatrixA below{c_.erasure[i + 1] + i, 0, kChunk};
      if (i + 1 < rows)
        product(below, r_grad_.from(i + 1), r_grad_.from(i).added_to(), 1, values_, rows - 1 - i);
      const float beta_grad = dot(r_grad_[i], c_.r[i], values_);
      scale_row(r_grad_[i], c_.beta[i], values_, r_grad_[i]);
      if (i >= c_.tokens) continue;
      write_scalar(beta_grad, grad_.beta_grad + ((c_.first + i) * c_.a.heads + head));
      write_row(r_grad_[i], c_.a.value_dim, c_.value_row(grad_.v_grad, head, i));
    }
  }

  // Through q_i . k_j and k_i . k_j, and the decays that they are multiplied by.
  void through_products(const Rows& q_grad, const Rows& k_grad) {
    const int64_t rows = c_.rows;
    turn(c_.u, rows, values_, u_transposed_);
    product(out_grad_.left(), u_transposed_, qk_grad_.replaced(), rows, rows, values_);
    product(r_grad_.left(), u_transposed_, kk_grad_.replaced(), rows, rows, values_);
    for (int64_t i = 0; i < rows; ++i) {
      kk_grad_[i][i] = 0;
      for (int64_t j = 0; j < rows; j += kLanes) {
        const Vec qk = load(qk_grad_[i] + j), kk = load(kk_grad_[i] + j), decay = load(c_.decay[i] + j);
        store(log_decay_grad_[i] + j, qk * load(c_.weights[i] + j) + kk * load(c_.erasure[i] + j));
        store(qk_grad_[i] + j, qk * decay);
        store(kk_grad_[i] + j, -kk * decay);
      }
    }
    for (int64_t i = 0; i < rows; ++i) {  // k is on both sides
      for (int64_t j = 0; j < i; ++j) kk_grad_[j][i] = kk_grad_[i][j];
    }
    product(qk_grad_.left(), c_.k, q_grad.added_to(), rows, keys_, rows);
    product(qk_grad_.left_transposed(), c_.q, k_grad.added_to(), rows, keys_, rows);
    product(kk_grad_.left(), c_.k, k_grad.added_to(), rows, keys_, rows);
  }

  // Through S^T q_i, S^T k_i and the chunk's additions to the state.
  void through_state(const Rows& state, const Rows& state_grad, const Rows& q_grad, const Rows& k_grad) {
    // grad_i += sign * factors[i] * (turned_^T x_i);  log_grads[i] += the part of that along keys_i
    const auto add = [&](const Rows& x, float sign, const float* factors, const Rows& keys, const Rows& grad,
                         float* log_grads) {
      product(x.left(), turned_, key_rows_.replaced(), c_.rows, keys_, values_);
      for (int64_t i = 0; i < c_.rows; ++i) {
        add_scaled_row(key_rows_[i], sign * factors[i], keys_, grad[i]);
        log_grads[i] += sign * factors[i] * dot(key_rows_[i], keys[i], keys_);
      }
    };
    std::fill_n(log_from_start_grad_, kChunk, 0.f), std::fill_n(log_to_end_grad_, kChunk, 0.f);
    turn(state, keys_, values_, turned_);
    add(out_grad_, 1, c_.from_start, c_.q, q_grad, log_from_start_grad_);
    add(r_grad_, -1, c_.from_start, c_.k, k_grad, log_from_start_grad_);
    turn(state_grad, keys_, values_, turned_);
    add(c_.u, 1, c_.to_end(), c_.k, k_grad, log_to_end_grad_);
  }

  // g_m is in every decay that runs from before token m to it or past it. No term is added and taken back.
  void write_gate_grads(int64_t head, float across_the_chunk) {
    float* const from_each_token = log_to_end_grad_;
    float from_the_start = across_the_chunk;
    for (int64_t m = c_.tokens - 1; m >= 0; --m) {
      accumulate(log_decay_grad_[m], c_.rows, from_each_token);
      from_the_start += log_from_start_grad_[m];
      const float from_earlier =
          sum_over(m, [&](int64_t j, auto) PF_LAMBDA { return load(from_each_token + j); });
      write_scalar(from_the_start + from_earlier, grad_.g_grad + ((c_.first + m) * c_.a.heads + head));
    }
  }

  void step_back(const Rows& state_grad) {
    const auto add = [&](const Rows& keys, float sign, const Rows& values) {
      for (int64_t i = 0; i < c_.rows; ++i) scale_row(keys[i], sign * c_.from_start[i], keys_, key_rows_[i]);
      product(key_rows_.left_transposed(), values, state_grad.added_to(), keys_, values_, c_.rows);
    };
    scale_row(state_grad.data, c_.from_start[c_.rows - 1], keys_ * values_, state_grad.data);
    add(c_.q, 1, out_grad_);
    add(c_.k, -1, r_grad_);
  }

  const DeltaRuleGradArgs& grad_;
  const Chunk& c_;
  const int64_t keys_ = c_.key_width, values_ = c_.value_width;
  const OwnRows out_grad_{kChunk, values_}, r_grad_{kChunk, values_}, u_transposed_{values_, kChunk};
  const OwnRows qk_grad_{kChunk, kChunk}, kk_grad_{kChunk, kChunk}, log_decay_grad_{kChunk, kChunk};
  const OwnRows turned_{values_, keys_}, key_rows_{kChunk, keys_};
  float log_from_start_grad_[kChunk], log_to_end_grad_[kChunk];
};

}  // namespace pf::cpu::PF_TARGET::delta_rule
