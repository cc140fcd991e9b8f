// Attention. Forward, each group takes the path that suits its number of rows.
#include "api/attention.h"

#include "cpu/ops/attention/backward.h"
#include "cpu/ops/attention/decode.h"
#include "cpu/ops/attention/prefill.h"
#include "cpu/ops/kernels.h"

namespace pf::cpu::PF_TARGET {
namespace {

// Zeroes the tokens of a packed tensor that lie past its last offset.
void zero_padding(const AttentionArgs& a, const Heads& x, Array offsets, int64_t tokens) {
  if (!offsets) return;
  const int64_t used = offsets.index_at(a.batch);
  fill_zeros(x.row(0, used, 0), (tokens - used) * x.token_stride);
}

}  // namespace

void attention_forward(const AttentionArgs& a) {
  std::vector<Group> few_rows, many_rows;
  for (const Group& g : groups_of(a)) {
    if (g.rows() == 0) continue;
    if (suits_decode(g)) {
      few_rows.push_back(g);
    } else {
      many_rows.push_back(g);
    }
  }
  decode(few_rows);
  prefill(many_rows);
  zero_padding(a, a.out, a.query_offsets, a.queries);
}

void attention_backward(const AttentionGradArgs& grad) {
  const AttentionArgs& a = grad.forward;
  differentiate_groups(grad, groups_of(a));
  zero_padding(a, grad.q_grad, a.query_offsets, a.queries);
  zero_padding(a, grad.k_grad, a.key_offsets, a.keys);
  zero_padding(a, grad.v_grad, a.key_offsets, a.keys);
}

}  // namespace pf::cpu::PF_TARGET
