// Panels of words, as the matrix units read them (cpu/units/unit.h): [ceil(N / kPanel)][steps][kPanel], where
// a word holds two bfloat16 or four int8 along K. Reading them as floats serves gradients and checkpoints.
#include "cpu/gemm/quantize.h"
#include "cpu/gemm/read.h"
#include "cpu/units/unit.h"

namespace pf::cpu::PF_TARGET {
namespace {

// The stored elements, whose `load` takes one part of each of kLanes words. Padding reads as 0.
template <class T>
struct WordParts {
  static constexpr int kParts = kWordBytes / sizeof(T);
  const T* data;

  explicit WordParts(Array array) : data(static_cast<const T*>(array.data)) {}

  static PF_INLINE int64_t offset(int64_t stride, uint64_t i, uint64_t j) {
    return j / kPanel * stride + (i / kParts * kPanel + j % kPanel) * kParts + i % kParts;
  }
  static PF_INLINE int64_t adjacent_columns(int64_t) { return kPanel; }

  template <class Lanes>
  PF_INLINE Vec load(uint64_t at, Lanes) const {
    const Bits lowest = read<Bits>(data + at / kParts * kParts) >> at % kParts * 8 * sizeof(T);
    if constexpr (kParts == 2) return (Vec)(lowest << 16);
    return __builtin_convertvector((Ints)(lowest & 0xff) - 128, Vec);
  }
};

template <class T>
void read_rows(const Matrix& matrix, const Block& block, float* to, int64_t stride) {
  read_block<WordParts<T>>(Tag<WordParts<T>>{}, matrix, block, ToRows{to, stride});
}

template <class T>
void read_strips(const Matrix& matrix, const Block& block, float* to) {
  read_block<WordParts<T>>(Tag<WordParts<T>>{}, matrix, block, ToStrips{to, block.rows});
}

// Rows past K are the padding.
PF_INLINE Vec load_row(const WeightColumns& from, int64_t k, int64_t n) {
  return k < from.K ? load(from.data + k * from.stride + n) : Vec{};
}

void pack_pairs(const WeightColumns& from, const Matrix& packed) {
  BFloat16* const to = static_cast<BFloat16*>(packed.base.data);
  for (int64_t n = 0; n < round_up(from.columns, kPanel); n += kLanes) {
    for (int64_t k = 0; k < packed.stride / kPanel; k += 2) {
      const Bits words = to_bfloat16_words(load_row(from, k, n), load_row(from, k + 1, n));
      write(to + WordParts<BFloat16>::offset(packed.stride, k, from.column + n), words);
    }
  }
}

void pack_quads(const WeightColumns& from, const Matrix& packed) {
  store_column_scales(from, packed);
  uint8_t* const to = static_cast<uint8_t*>(packed.base.data);
  for (int64_t n = 0; n < round_up(from.columns, kPanel); n += kLanes) {
    const Vec divisors = column_divisors(from, n);
    for (int64_t k = 0; k < packed.stride / kPanel; k += 4) {
      Ints values[4];
      PF_UNROLL for (int i = 0; i < 4; ++i) values[i] = quantize_weights(load_row(from, k + i, n), divisors);
      write(to + WordParts<uint8_t>::offset(packed.stride, k, from.column + n), to_unsigned_words(values));
    }
  }
}

}  // namespace

constexpr FormatKernels kBFloat16Words = {read_rows<BFloat16>, read_strips<BFloat16>, nullptr, 0, pack_pairs};
constexpr FormatKernels kInt8Words = {read_rows<uint8_t>, read_strips<uint8_t>, nullptr, 0, pack_quads};

}  // namespace pf::cpu::PF_TARGET
