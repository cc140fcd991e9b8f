// One step of a decoder over a paged cache: from token ids to logits.
#pragma once

#include <deque>

#include "api/linear.h"
#include "api/moe.h"
#include "api/paged.h"
#include "api/rotation.h"

namespace pf {

struct DecoderSpec {
  int heads, kv_heads, head_dim;
  float norm_eps, last_norm_eps, weight_offset, scale, softcap;
  float embedding_scale, logit_softcap;
  bool interleaved, grouped_qkv;
  int64_t padding_id;  // embedded as zeros; negative for none
  Compute compute;
};

struct DecoderEnds {
  Tensor embedding, norm;
  Projection head;
  DecoderSpec spec;
};

struct DecoderLayer {
  Tensor attention_norm, mlp_norm;
  Tensor q_norm, k_norm, attention_out_norm, mlp_out_norm;  // optional
  Projection qkv, out;
  Projection gate_up, down;  // optional beside experts, where they are the shared ones
  InPlace k_pages, v_pages;
  int64_t window;  // the keys seen before a query's own; negative for all
  std::string_view activation;
};

// The experts of the last layer that was added, for the next type of token.
struct DecoderMixture {
  Projection router;
  Routing routing;
  Experts experts;
};

// A model and its cache, checked once: a step has no time to read hundreds of tensors. The binding keeps
// them alive, and the object in one place.
struct Decoder {
  struct Mixture {
    BoundLinear router;
    RouteArgs route;
    std::vector<Expert> experts;
  };

  struct Layer {
    NormArgs attention_norm, mlp_norm, attention_out_norm, mlp_out_norm;  // the last two may have no weight
    HeadNorm q_norm, k_norm;
    BoundLinear qkv, out, gate_up, down;
    std::deque<Mixture> mixtures;  // by the type of token; a lone one takes every type
    Array k_pages, v_pages;
    int64_t window;
  };

  DecoderSpec spec;
  Array embedding;
  int64_t embedding_rows, hidden;
  NormArgs norm;
  BoundLinear head;
  std::deque<Layer> layers;
  Shape pages;

  Decoder(Context& context, const DecoderEnds& ends) : spec(ends.spec) {
    require(0 < std::min({spec.heads, spec.kv_heads, spec.head_dim}) && spec.head_dim <= kMaxHeadDim,
            "there are ", spec.heads, " and ", spec.kv_heads, " heads of ", spec.head_dim);
    require(spec.heads % spec.kv_heads == 0, "the key heads do not divide the query heads");
    const Shape& table = shape_of("embedding", ends.embedding, 2, 2);
    require(!table.is_empty(), "embedding is empty");
    embedding = context.read("embedding", ends.embedding, table);
    embedding_rows = table[0];
    hidden = table[1];
    norm = read_norm(context, ends.norm);
    norm.eps = spec.last_norm_eps;
    head.read(context, ends.head, hidden, "identity");
  }

  int64_t width_of(int64_t heads) const { return heads * spec.head_dim; }
  int64_t qkv_heads() const { return spec.heads + int64_t{2} * spec.kv_heads; }

  NormArgs read_norm(Context& context, const Tensor& weight) const {
    NormArgs a{};
    a.weight = context.read_optional("a norm's weight", weight, {hidden});
    a.width = hidden;
    a.eps = spec.norm_eps;
    a.weight_offset = spec.weight_offset;
    return a;
  }

  void add(Context& context, const DecoderLayer& given) {
    Layer& layer = layers.emplace_back();
    layer.attention_norm = read_norm(context, given.attention_norm);
    layer.mlp_norm = read_norm(context, given.mlp_norm);
    layer.attention_out_norm = read_norm(context, given.attention_out_norm);
    layer.mlp_out_norm = read_norm(context, given.mlp_out_norm);
    const HeadNorms norms{given.q_norm, given.k_norm, spec.norm_eps, spec.weight_offset};
    layer.q_norm = norms.read(context, "q_norm", norms.q, spec.head_dim);
    layer.k_norm = norms.read(context, "k_norm", norms.k, spec.head_dim);

    layer.qkv.read(context, given.qkv, hidden, "identity");
    layer.out.read(context, given.out, width_of(spec.heads), "identity");
    if (!given.gate_up.weights.empty()) {
      layer.gate_up.read(context, given.gate_up, hidden, given.activation);
      layer.down.read(context, given.down, layer.gate_up.width(), "identity");
    }
    require(layer.qkv.width() == width_of(qkv_heads()) && layer.out.width() == hidden &&
                (!layer.down || layer.down.width() == hidden),
            "a layer's widths do not go with the spec");

    const Shape& own = shape_of("k_pages", given.k_pages, 4, 4);
    if (layers.size() == 1) pages = {own[0], spec.kv_heads, own[2], spec.head_dim};
    layer.k_pages = context.modify("k_pages", given.k_pages, pages);
    layer.v_pages = context.modify("v_pages", given.v_pages, pages, {layer.k_pages.dtype});
    layer.window = given.window < 0 ? kUnlimited : std::min(given.window, kUnlimited);
  }

  void add(Context& context, const DecoderMixture& given) {
    Mixture& mixture = layers.back().mixtures.emplace_back();
    mixture.experts = given.experts.read(context, hidden);
    mixture.router.read(context, given.router, hidden, "identity");
    mixture.route = given.routing.read(context, mixture.experts.size());
    require(mixture.router.width() == mixture.route.experts, "the router does not go with the experts");
  }
};

struct DecoderStepArgs {
  const Decoder* decoder;
  int64_t tokens;
  DType dtype;            // of the activations
  Array ids, embeddings;  // an id of -1 - i stands for row i of `embeddings`
  int64_t planes;         // of each embedding: those after the first are added after the first layers
  Array token_types;      // [tokens], optional
  struct Tables {
    Array cos, sin;  // [tokens, width]
    int64_t width;
  } tables, window_tables;  // the second are for layers with a window
  Array slots;
  AttentionArgs attention;  // without its arrays and window
  int64_t wanted;           // how many tokens get logits
  Array wanted_tokens, logits;
};

// -> the logits [R, vocabulary] after the R tokens in `wanted`
struct DecoderStep {
  Tensor ids, embeddings, token_types, cos, sin, window_cos, window_sin, slots;
  PagedRows rows;
  Tensor wanted;  // optional: there is then no output
  const Decoder* decoder;

  void run(Context& context) const {
    const DecoderSpec& spec = decoder->spec;
    require(!decoder->layers.empty(), "the decoder has no layer");
    DecoderStepArgs a{decoder, shape_of("ids", ids, 1, 1)[0]};
    a.tables = read_tables(context, a.tokens, cos, sin);
    a.window_tables = window_cos ? read_tables(context, a.tokens, window_cos, window_sin) : a.tables;
    a.dtype = a.tables.cos.dtype;  // the activations take it
    read_tokens(context, a);
    a.slots = context.read("slots", slots, {a.tokens}, kIndices);
    context.check_indices("slots", a.slots, a.tokens, decoder->pages[0] * decoder->pages[2]);
    a.attention = rows.read(context, {a.tokens, spec.heads, spec.head_dim}, decoder->pages);
    read_score_options(context, a.attention, {}, {-1, 0, spec.scale, spec.softcap, spec.compute});
    if (wanted) read_wanted(context, a);
    context.launch(&a);
  }

  DecoderStepArgs::Tables read_tables(Context& context, int64_t tokens, const Tensor& cos,
                                      const Tensor& sin) const {
    const int64_t width = shape_of("cos", cos, 2, 2)[1];
    require(width % 2 == 0 && width <= decoder->spec.head_dim, "cos has shape ", cos.shape,
            "; expected an even last axis of at most ", decoder->spec.head_dim);
    return {context.read("cos", cos, {tokens, width}), context.read("sin", sin, {tokens, width}), width};
  }

  void read_tokens(Context& context, DecoderStepArgs& a) const {
    const int64_t given = embeddings ? shape_of("embeddings", embeddings, 3, 3)[0] : 0;
    a.planes = embeddings ? std::max<int64_t>(1, embeddings.shape[1]) : 1;
    a.embeddings = context.read_optional("embeddings", embeddings, {given, a.planes, decoder->hidden});
    a.token_types = context.read_optional("token_types", token_types, {a.tokens}, kIndices);
    a.ids = context.read("ids", ids, {a.tokens}, kIndices);
    for (int64_t i = 0; i < a.tokens; ++i) {
      const int64_t id = a.ids.index_at(i);
      require(-given <= id && id < decoder->embedding_rows, "ids holds ", id, "; expected values in [",
              -given, ", ", decoder->embedding_rows, ")");
    }
  }

  void read_wanted(Context& context, DecoderStepArgs& a) const {
    a.wanted = shape_of("wanted", wanted, 1, 1)[0];
    a.wanted_tokens = context.read("wanted", wanted, {a.wanted}, kIndices);
    context.check_indices("wanted", a.wanted_tokens, a.wanted, a.tokens);
    a.logits = context.output({a.wanted, decoder->head.width()}, a.dtype);
  }
};

}  // namespace pf
