// Storing new keys and values in their pages. Attention over the pages is in attention/.
#include "api/paged.h"

#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"

namespace pf::cpu::PF_TARGET {

void paged_write(const PagedWriteArgs& a) {
  parallel_rows(a.tokens, 2 * a.kv_heads * a.head_dim, [&](int64_t begin, int64_t end) {
    const Scratch wide(round_up(a.head_dim, kLanes));
    for (int64_t token = begin; token < end; ++token) {
      const int64_t slot = a.slots.index_at(token), page = slot / a.page_size, place = slot % a.page_size;
      for (int64_t head = 0; head < a.kv_heads; ++head) {
        widen(a.k.row(0, token, head), a.head_dim, wide);
        narrow(wide, a.head_dim, a.k_pages.row(page, place, head));
        widen(a.v.row(0, token, head), a.head_dim, wide);
        narrow(wide, a.head_dim, a.v_pages.row(page, place, head));
      }
    }
  });
}

}  // namespace pf::cpu::PF_TARGET
