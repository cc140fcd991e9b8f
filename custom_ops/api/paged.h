// Writing to and attending over a paged cache: keys and values as [pages, Hk, page_size, D].
#pragma once

#include "api/attention.h"

namespace pf {

// Token t's heads go to place slots[t] % page_size of page slots[t] / page_size, rounded to the pages' dtype.
struct PagedWriteArgs {
  Heads k, v;              // batch 0
  Heads k_pages, v_pages;  // a page is a batch
  Array slots;
  int64_t tokens, kv_heads, head_dim, page_size;
};

struct PagedWrite {
  Tensor k, v;
  InPlace k_pages, v_pages;
  Tensor slots;

  void run(Context& context) const {
    const Shape& pages = shape_of("k_pages", k_pages, 4, 4);
    const int64_t tokens = shape_of("k", k, 3, 3)[0];
    const Shape heads{tokens, pages[1], pages[3]}, rank_4{1, tokens, pages[1], pages[3]};
    const Layout layout("bshd"), page_layout("bhsd");
    PagedWriteArgs a{};
    a.k = layout.view(context.read("k", k, heads), rank_4);
    a.v = layout.view(context.read("v", v, heads, {k.array.dtype}), rank_4);
    a.k_pages = page_layout.view(context.modify("k_pages", k_pages, pages), pages);
    a.v_pages = page_layout.view(context.modify("v_pages", v_pages, pages, {k_pages.array.dtype}), pages);
    a.slots = context.read("slots", slots, {tokens}, kIndices);
    context.check_indices("slots", a.slots, tokens, Shape{pages[0], pages[2]}.elements());
    a.tokens = tokens;
    a.kv_heads = pages[1];
    a.page_size = pages[2];
    a.head_dim = pages[3];
    context.launch(&a);
  }
};

// Which queries and which pages belong to each row of a batch.
struct PagedRows {
  Tensor page_table, kv_lengths;
  Tensor query_offsets;  // optional: each row then has one query

  // Causal attention of q [tokens, H, D] to pages of this shape. The arrays of q, k, v and out are left to
  // the caller.
  AttentionArgs read(Context& context, const Shape& q, const Shape& pages) const {
    const Shape& table = shape_of("page_table", page_table, 2, 2);
    const int64_t rows = table[0];
    require(query_offsets || q[0] == rows, "q has shape ", q, "; expected one token for each of ", rows,
            " rows");
    const Shape queries = query_offsets ? Shape{1, q[0], q[1], q[2]} : Shape{rows, 1, q[1], q[2]};
    AttentionArgs a = describe_attention(queries, Layout("bshd"), {queries[0], pages[1], pages[2], pages[3]},
                                         Layout("bhsd"));
    a.batch = rows;
    a.right = 0;
    if (query_offsets) a.query_offsets = read_offsets(context, "cu_seqlens_q", query_offsets, rows, q[0]);
    a.paging = {context.read("page_table", page_table, table, kIndices),
                context.read("kv_lengths", kv_lengths, {rows}, kIndices), table[1], pages[2], pages[0]};

    const int64_t capacity = Shape{table[1], pages[2]}.elements();
    for (int64_t row = 0; context.on_host() && row < rows; ++row) {
      const int64_t length = a.paging.lengths.index_at(row);
      require(0 <= length && length <= capacity, "kv_lengths holds ", length, "; expected 0 to the ",
              capacity, " tokens that a row of page_table has room for");
      const int64_t used = length ? (length - 1) / pages[2] + 1 : 0;
      context.check_indices("page_table", a.paging.table + row * table[1], used, pages[0]);
    }
    return a;
  }
};

struct PagedAttention {
  Tensor q, k_pages, v_pages;
  PagedRows rows;
  ScoreOptions scores;

  void run(Context& context) const {
    const Shape& pages = shape_of("k_pages", k_pages, 4, 4);
    AttentionArgs a = rows.read(context, shape_of("q", q, 3, 3), pages);
    read_score_options(context, a, {}, scores);
    a.q.base = context.read("q", q, q.shape);
    a.k.base = context.read("k_pages", k_pages, pages);
    a.v.base = context.read("v_pages", v_pages, pages, {a.k.base.dtype});
    a.out.base = context.output(q.shape, a.q.base.dtype);
    if (a.out.base) context.launch(&a);
  }
};

}  // namespace pf
