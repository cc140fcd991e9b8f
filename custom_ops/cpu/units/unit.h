// A matrix unit: the instructions that multiply int8 or bfloat16 and sum in 32 bits.
//
// Every unit reads the same operands, in steps of one 32-bit word: four int8 or two bfloat16 along K.
//   A   rows of words
//   B   panels, [steps][16 columns] of words. int8 is stored unsigned, as the value + 128.
// Each file in this folder is one unit, compiled once with its own flags.
#pragma once

#include <cstdint>

namespace pf::cpu {

constexpr int64_t kWordBytes = 4;
constexpr int64_t kStepBytes = 16 * kWordBytes;  // of a panel

// An int8 row has a scale for each run of this many inputs. One for the whole row would let a few large
// channels wipe out the rest; each halving from here costs a tenth of the speed.
constexpr int64_t kGroup = 128;
constexpr int64_t kGroupSteps = kGroup / kWordBytes;

constexpr int kMaxFourSum = 128;  // see Unit::sums_in_16_bits
constexpr int kMaxInt16 = 4095;   // so that a group of int16 products sums within 32 bits

struct GroupScale {
  float scale;
  int32_t offset;  // -128 times the group's sum, which undoes B's + 128
};

// C[rows, 16 panels] = A B. A row of C depends on that row of A alone, whatever the sizes.
struct Product {
  const char* a;  // readable up to a multiple of 16 rows
  int64_t a_stride;
  const GroupScale* scales;  // int8 only
  int64_t scales_stride;
  const char* b;
  int64_t panel_bytes;
  float* c;
  int64_t c_stride;
  int64_t rows, panels;
  int64_t steps;            // a positive multiple of the unit's step_multiple
  bool accumulate = false;  // add to C instead of replacing it
  bool continues = false;   // the next product takes the panels after these, so they are worth prefetching
};

// How a tall A is cut. A block stays in the second-level cache while B streams past it.
struct RowBlocks {
  int64_t multiple = 48;  // whole tiles
  int64_t max_rows = 192, max_bytes = 384 << 10;
};

struct Unit {
  const char* name;
  int64_t step_multiple;  // at most 16
  void (*multiply)(const Product& product);
  RowBlocks row_blocks = {};
  // It adds four products in 16 bits: of each 8 inputs, numbers 0, 1, 4, 5 and numbers 2, 3, 6, 7. B is up to
  // 255, so the positive values of A in such a four may add up to kMaxFourSum at most, and so may the
  // negative.
  bool sums_in_16_bits = false;
  // Such an A is too coarse for attention's scores. They take this product, of two signed int16 to a word.
  void (*multiply_int16)(const Product& product) = nullptr;
};

extern const Unit kAvx2Int8, kAvxVnniInt8, kAvx512VnniInt8, kAmxInt8, kDotprodInt8, kI8mmInt8;
extern const Unit kAvx512BFloat16, kAmxBFloat16, kBfmmlaBFloat16;

}  // namespace pf::cpu
