#include "cpu/runtime/self_test.h"

#include <cstring>
#include <vector>

namespace pf::cpu {
namespace {

// Past one tile of every unit in each direction, and past one group.
constexpr int64_t kRows = 35, kPaddedRows = 48, kPanels = 5, kColumns = 16 * kPanels, kSteps = 48;

// From -127 to 127, with runs of the extremes, on which a 16-bit sum would saturate.
int value_at(int64_t line, int64_t k) {
  return line < 2 ? 127 - 254 * line : (line * 89 + k * k * 7 + k) % 255 - 127;
}

void put(std::vector<char>& words, int64_t word, int64_t part, int value, bool int8) {
  if (int8) {
    words[word * kWordBytes + part] = value;
    return;
  }
  const float wide = value;
  uint32_t bits;
  std::memcpy(&bits, &wide, sizeof bits);
  const uint16_t high = bits >> 16;
  std::memcpy(&words[word * kWordBytes + part * sizeof high], &high, sizeof high);
}

}  // namespace

bool passes_self_test(const Unit& unit, bool int8) {
  const int64_t per_word = int8 ? 4 : 2, K = kSteps * per_word;
  std::vector<char> a(kPaddedRows * kSteps * kWordBytes), b(kPanels * kSteps * kStepBytes);
  std::vector<GroupScale> scales(2 * kRows);
  std::vector<float> c(kRows * kColumns), expected(kRows * kColumns);
  for (int64_t k = 0; k < K; ++k) {
    const int64_t step = k / per_word, group = step / kGroupSteps;
    const float scale = int8 ? 1 + group : 1;
    int column_values[kColumns];
    for (int64_t n = 0; n < kColumns; ++n) {
      column_values[n] = value_at(n, k + 3);
      put(b, (n / 16 * kSteps + step) * 16 + n % 16, k % per_word, column_values[n] + (int8 ? 128 : 0), int8);
    }
    for (int64_t m = 0; m < kRows; ++m) {
      const int value = unit.sums_in_16_bits ? value_at(m, k) * kMaxFourSum / (4 * 127) : value_at(m, k);
      put(a, m * kSteps + step, k % per_word, value, int8);
      scales[2 * m + group] = {scale, scales[2 * m + group].offset - 128 * value};
      for (int64_t n = 0; n < kColumns; ++n) expected[m * kColumns + n] += scale * value * column_values[n];
    }
  }
  unit.multiply({a.data(), kSteps * kWordBytes, scales.data(), 2, b.data(), kSteps * kStepBytes, c.data(),
                 kColumns, kRows, kPanels, kSteps});
  return c == expected;
}

}  // namespace pf::cpu
