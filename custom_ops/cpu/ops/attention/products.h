// Flash attention's two products, in each arithmetic. A task has one `Scores` and one `Values`. Each takes a
// block of keys once, in its own form, and then meets every tile of the task's queries.
#pragma once

#include "cpu/gemm/narrow_rows.h"
#include "cpu/gemm/quantize.h"
#include "cpu/ops/attention/tile.h"

namespace pf::cpu::PF_TARGET {

// Where a vector of queries lies in a unit's B of [panel][steps][kPanel] words.
constexpr int64_t word_at(int64_t steps, int64_t step, uint64_t lane) {
  return (lane / kPanel * steps + step) * kPanel + lane % kPanel;
}

// C[rows][the tile's queries] = A B, in steps that are whole for `unit`.
inline Product tile_product(const QueryTile& tile, const float* a, int64_t a_words, const float* b,
                            int64_t b_steps, float* c, int64_t rows, int64_t steps) {
  Product p{};
  p.a = reinterpret_cast<const char*>(a);
  p.a_stride = a_words * kWordBytes;
  p.b = reinterpret_cast<const char*>(b);
  p.panel_bytes = b_steps * kStepBytes;
  p.c = c;
  p.c_stride = kTileQueries;
  p.rows = rows;
  p.panels = ceil_div(tile.width, kPanel);
  p.steps = steps;
  return p;
}

// scores[key][query] = K Q^T. `queries` come scaled, as [channel][kTileQueries].
class Float32Scores {
 public:
  Float32Scores(const Group& g, int64_t tiles, const Unit*)
      : g_(g),
        padded_(round_up(g.args->head_dim, kLanes)),
        q_(tiles * padded_ * kTileQueries),
        k_(kKeyBlock * padded_) {}

  void take_queries(int64_t t, const QueryTile&, const float* queries) {
    std::copy_n(queries, padded_ * kTileQueries, q_ + t * padded_ * kTileQueries);
  }
  void take_keys(Span block) { g_.widen_keys(g_.args->k, block, k_); }

  // For `keys` keys of the block, after the first `skipped`.
  void multiply(int64_t t, const QueryTile& tile, int64_t skipped, int64_t keys, float* scores) const {
    PF_TARGET::multiply({k_ + skipped * padded_, padded_, 1}, {q_ + t * padded_ * kTileQueries, kTileQueries},
                        {scores, kTileQueries}, keys, tile.width, g_.args->head_dim);
  }

 private:
  const Group& g_;
  const int64_t padded_;
  const Scratch q_, k_;
};

class BFloat16Scores {
 public:
  BFloat16Scores(const Group& g, int64_t tiles, const Unit* unit)
      : g_(g),
        unit_(*unit),
        padded_(round_up(g.args->head_dim, kLanes)),
        steps_(round_up(ceil_div(g.args->head_dim, 2), unit->step_multiple)),
        row_words_(round_up(steps_, kLineFloats)),
        q_(tiles * steps_ * kTileQueries),
        k_((kKeyBlock + 15) * row_words_) {
    std::fill_n(k_.data(), (kKeyBlock + 15) * row_words_, 0.f);
  }

  void take_queries(int64_t t, const QueryTile& tile, const float* queries) {
    for (int64_t lane = 0; lane < tile.width; lane += kLanes) {
      for (int64_t step = 0; step < steps_; ++step) {
        const float* const pair = queries + 2 * step * kTileQueries + lane;
        const Bits words =
            2 * step < padded_ ? to_bfloat16_words(load(pair), load(pair + kTileQueries)) : Bits{};
        write(q_ + t * steps_ * kTileQueries + word_at(steps_, step, lane), words);
      }
    }
  }

  void take_keys(Span block) {
    const Scratch wide(kKeyBlock * padded_);
    g_.widen_keys(g_.args->k, block, wide);
    for (int64_t key = 0; key < block.size(); ++key)
      narrow(wide + key * padded_, padded_, {k_ + key * row_words_, DType::kBFloat16});
  }

  void multiply(int64_t t, const QueryTile& tile, int64_t skipped, int64_t keys, float* scores) const {
    const float *const k = k_ + skipped * row_words_, *const q = q_ + t * steps_ * kTileQueries;
    unit_.multiply(tile_product(tile, k, row_words_, q, steps_, scores, keys, steps_));
  }

 private:
  const Group& g_;
  const Unit& unit_;
  const int64_t padded_, steps_, row_words_;
  const Scratch q_, k_;
};

// Each lane's largest magnitude in `count` vectors that lie `stride` apart. NaN if one is not finite.
PF_INLINE Vec largest_or_nan(const float* x, int64_t count, int64_t stride) {
  Vec largest = {}, poison = {};
  for (int64_t i = 0; i < count; ++i) {
    largest = max(abs(load(x + i * stride)), largest);
    poison += load(x + i * stride) * 0;
  }
  return largest + poison;
}

PF_INLINE void scale_by_query(const QueryTile& tile, int64_t keys, const float* scales, float* scores) {
  tile.for_each(keys, [&](int64_t, int64_t lane, int64_t at)
                          PF_LAMBDA { store(scores + at, load(scores + at) * load(scales + lane)); });
}

// Each query and each key has a scale, for heads of at most kGroup channels.
class Int8Scores {
 public:
  Int8Scores(const Group& g, int64_t tiles, const Unit* unit)
      : g_(g),
        unit_(*unit),
        padded_(round_up(g.args->head_dim, kLanes)),
        steps_(round_up(ceil_div(g.args->head_dim, 4), unit->step_multiple)),
        q_(tiles * steps_ * kTileQueries),
        q_scales_(tiles * kTileQueries),
        k_((kKeyBlock + 15) * kGroupSteps) {}

  void take_queries(int64_t t, const QueryTile& tile, const float* queries) {
    for (int64_t lane = 0; lane < tile.width; lane += kLanes) {
      const Vec scale = largest_or_nan(queries + lane, padded_, kTileQueries) / 127;
      store(q_scales_ + t * kTileQueries + lane, scale);
      for (int64_t step = 0; step < steps_; ++step) {
        Ints values[4] = {};
        for (int i = 0; i < 4 && 4 * step < padded_; ++i)
          values[i] = quantize_weights(load(queries + (4 * step + i) * kTileQueries + lane), scale);
        write(q_ + t * steps_ * kTileQueries + word_at(steps_, step, lane), to_unsigned_words(values));
      }
    }
  }

  void take_keys(Span block) {
    float row[kGroup] = {};
    for (int64_t key = 0; key < block.size(); ++key) {
      widen(g_.key_row(g_.args->k, block.begin + key), g_.args->head_dim, row);
      k_scales_[key] =
          quantize_group(unit_, row, kGroup, reinterpret_cast<int8_t*>(k_ + key * kGroupSteps), nullptr);
    }
  }

  void multiply(int64_t t, const QueryTile& tile, int64_t skipped, int64_t keys, float* scores) const {
    const float *const k = k_ + skipped * kGroupSteps, *const q = q_ + t * steps_ * kTileQueries;
    Product p = tile_product(tile, k, kGroupSteps, q, steps_, scores, keys, steps_);
    p.scales = k_scales_ + skipped;
    p.scales_stride = 1;
    unit_.multiply(p);
    scale_by_query(tile, keys, q_scales_ + t * kTileQueries, scores);
  }

 private:
  const Group& g_;
  const Unit& unit_;
  const int64_t padded_, steps_;
  const Scratch q_, q_scales_, k_;
  GroupScale k_scales_[kKeyBlock];
};

// As Int8Scores, for a unit that has `multiply_int16`.
class Int16Scores {
 public:
  Int16Scores(const Group& g, int64_t tiles, const Unit* unit)
      : g_(g),
        unit_(*unit),
        padded_(round_up(g.args->head_dim, kLanes)),
        steps_(padded_ / 2),
        q_(tiles * steps_ * kTileQueries),
        q_scales_(tiles * kTileQueries),
        k_(kKeyBlock * steps_) {}

  void take_queries(int64_t t, const QueryTile& tile, const float* queries) {
    for (int64_t lane = 0; lane < tile.width; lane += kLanes) {
      const Vec scale = largest_or_nan(queries + lane, padded_, kTileQueries) / kMaxInt16;
      store(q_scales_ + t * kTileQueries + lane, scale);
      for (int64_t step = 0; step < steps_; ++step) {
        const float* const pair = queries + 2 * step * kTileQueries + lane;
        const Bits first = (Bits)levels(load(pair), scale),
                   second = (Bits)levels(load(pair + kTileQueries), scale);
        write(q_ + t * steps_ * kTileQueries + word_at(steps_, step, lane), (first & 0xffff) | second << 16);
      }
    }
  }

  void take_keys(Span block) {
    const Scratch wide(kKeyBlock * padded_);
    g_.widen_keys(g_.args->k, block, wide);
    for (int64_t key = 0; key < block.size(); ++key) {
      const float* const row = wide + key * padded_;
      const Vec largest = largest_or_nan(row, padded_ / kLanes, kLanes);
      const float scale = (max_of(largest) + sum_of(largest * 0)) / kMaxInt16;
      k_scales_[2 * key] = k_scales_[2 * key + 1] = {scale, 0};  // a head is one group of steps, or two
      for (int64_t i = 0; i < padded_; i += kLanes)
        write(k_ + key * steps_ + i / 2, high_halves((Bits)levels(load(row + i), splat(scale)) << 16));
    }
  }

  void multiply(int64_t t, const QueryTile& tile, int64_t skipped, int64_t keys, float* scores) const {
    const float *const k = k_ + skipped * steps_, *const q = q_ + t * steps_ * kTileQueries;
    Product p = tile_product(tile, k, steps_, q, steps_, scores, keys, steps_);
    p.scales = k_scales_ + 2 * skipped;
    p.scales_stride = 2;
    unit_.multiply_int16(p);
    scale_by_query(tile, keys, q_scales_ + t * kTileQueries, scores);
  }

 private:
  // Zeros where the scale is NaN, which then spoils the scores, or too small to be exact.
  static PF_INLINE Ints levels(Vec x, Vec scale) {
    return scale > 0x1p-126f ? round_to_ints(x / scale) : Ints{};
  }

  const Group& g_;
  const Unit& unit_;
  const int64_t padded_, steps_;
  const Scratch q_, q_scales_, k_;
  GroupScale k_scales_[2 * kKeyBlock];
};

// out[channel][query] = factors * out + V^T P, where P = exp(scores - shift).
class Float32Values {
 public:
  static constexpr float kHeadroom = 0;  // how far a score may pass row_max before that is raised

  Float32Values(const Group& g, const Unit*)
      : g_(g), padded_(round_up(g.args->head_dim, kLanes)), v_(kKeyBlock * padded_) {}

  void take_values(Span block) { g_.widen_keys(g_.args->v, block, v_); }

  // Forms P for the vector of queries at `lane`, and returns its sum over the keys.
  PF_INLINE Vec exponentiate(float* scores, int64_t lane, int64_t, int64_t keys, Vec shift) const {
    Vec sum = {};
    for (int64_t at = lane; at < keys * kTileQueries; at += kTileQueries) {
      const Vec weight = exp_no_overflow(load(scores + at) - shift);
      store(scores + at, weight);
      sum += weight;
    }
    return sum;
  }

  void multiply(const QueryTile& tile, int64_t skipped, int64_t keys, const float* scores,
                const float* factors, float* out) const {
    const MatrixA v_transposed{v_ + skipped * padded_, 1, padded_};
    const MatrixC C{out, kTileQueries, /*accumulate=*/true, factors};
    PF_TARGET::multiply(v_transposed, {scores, kTileQueries}, C, g_.args->head_dim, tile.width, keys);
  }

 private:
  const Group& g_;
  const int64_t padded_;
  const Scratch v_;
};

// A word is two keys. The product starts at the block's first key, with weights of 0 for those skipped.
class BFloat16Values {
 public:
  // Rescaling is a pass of its own here. Weights of up to e^5 round no worse, and make it rare.
  static constexpr float kHeadroom = 5;

  BFloat16Values(const Group& g, const Unit* unit)
      : g_(g),
        unit_(*unit),
        padded_(round_up(g.args->head_dim, kLanes)),
        v_(round_up(padded_, 16) * kSteps),
        weights_(kSteps * kTileQueries) {}

  void take_values(Span block) {
    const Scratch wide(kKeyBlock * padded_), words(kSteps * padded_);
    g_.widen_keys(g_.args->v, block, wide);
    std::fill(wide + block.size() * padded_, wide + kKeyBlock * padded_, 0.f);
    for (int64_t step = 0; step < kSteps; ++step) {
      const float* const pair = wide + 2 * step * padded_;
      for (int64_t i = 0; i < padded_; i += kLanes)
        write(words + step * padded_ + i, to_bfloat16_words(load(pair + i), load(pair + padded_ + i)));
    }
    transpose(words, padded_, kSteps, padded_, v_, kSteps);
  }

  PF_INLINE Vec exponentiate(const float* scores, int64_t lane, int64_t skipped, int64_t keys,
                             Vec shift) const {
    float* const words = weights_ + word_at(kSteps, 0, lane);
    const float* const column = scores + lane;
    const int64_t end = skipped + keys;
    Vec sum = {};
    const auto weight = [&](int64_t key) PF_LAMBDA {
      return rough_exp(load(column + (key - skipped) * kTileQueries) - shift);
    };
    const auto put = [&](int64_t step, Vec first, Vec second) PF_LAMBDA {
      // Halves round up. A NaN may be lost here, but not from the sum.
      write(words + step * kPanel, ((Bits)first + 0x8000) >> 16 | (((Bits)second + 0x8000) & 0xffff0000));
      sum += first + second;
    };
    int64_t step = 0;
    for (; 2 * step < skipped; ++step) put(step, Vec{}, 2 * step + 1 < skipped ? Vec{} : weight(skipped));
    for (; 2 * step + 1 < end; ++step) put(step, weight(2 * step), weight(2 * step + 1));
    for (; step < steps_for(end); ++step) put(step, 2 * step < end ? weight(2 * step) : Vec{}, Vec{});
    return sum;
  }

  void multiply(const QueryTile& tile, int64_t skipped, int64_t keys, const float*, const float* factors,
                float* out) const {
    const int64_t head_dim = g_.args->head_dim;
    for (int64_t lane = 0; lane < tile.width; lane += kLanes) {
      const Vec factor = load(factors + lane);
      if (!lane_mask(factor != 1)) continue;
      for (int64_t at = lane; at < head_dim * kTileQueries; at += kTileQueries)
        store(out + at, load(out + at) * factor);
    }
    Product p = tile_product(tile, v_, kSteps, weights_, kSteps, out, head_dim, steps_for(skipped + keys));
    p.accumulate = true;
    unit_.multiply(p);
  }

 private:
  static constexpr int64_t kSteps = kKeyBlock / 2;

  int64_t steps_for(int64_t keys) const { return round_up(ceil_div(keys, 2), unit_.step_multiple); }

  const Group& g_;
  const Unit& unit_;
  const int64_t padded_;
  const Scratch v_, weights_;  // [channel][kSteps] and [panel][kSteps][kPanel], of words
};

}  // namespace pf::cpu::PF_TARGET
