// Attention's forward pass: each group takes the path that suits its number of rows.
#pragma once

#include "cpu/attention_decode.h"
#include "cpu/attention_prefill.h"

namespace pf::cpu::PF_ISA {

inline void run(const AttentionArgs& a) {
  std::vector<Group> few_rows, many_rows;
  for (const Group& g : groups_of(a)) {
    if (g.rows()) (suits_decode(g) ? few_rows : many_rows).push_back(g);
  }
  decode(few_rows);
  prefill(many_rows);
  zero_padding(a, a.out, a.query_offsets, a.queries);
}

}  // namespace pf::cpu::PF_ISA
