// The x86 instructions of custom_ops/cpu/units/ in plain C++, after the operations in Intel's manual.
// What would fault on hardware aborts here.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef float __m512 __attribute__((vector_size(64)));
typedef short __m512bh __attribute__((vector_size(64)));

namespace stand_in {

template <class T>
T get(const void* from, int index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(from) + index * sizeof(T), sizeof(T));
  return value;
}

// The vector whose element i, of type T, is element(i).
template <class T, class V, class Element>
V build(Element element) {
  T elements[sizeof(V) / sizeof(T)];
  for (size_t i = 0; i < sizeof(V) / sizeof(T); ++i) elements[i] = element(i);
  return get<V>(elements, 0);
}

template <class A, class B>
int32_t dot4(const void* a, int a_word, const void* b, int b_word) {
  int32_t sum = 0;
  for (int i = 0; i < 4; ++i) sum += get<A>(a, 4 * a_word + i) * get<B>(b, 4 * b_word + i);
  return sum;
}

template <class V>
V dpbusd(V sum, V a, V b) {
  return build<int32_t, V>(
      [&](int i) { return get<int32_t>(&sum, i) + dot4<uint8_t, int8_t>(&a, i, &b, i); });
}

inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; }

// sum + a[i] b[j] of bfloat16, with subnormals taken for 0
inline float add_product(float sum, const void* a, int i, const void* b, int j) {
  const uint32_t left = uint32_t{get<uint16_t>(a, i)} << 16, right = uint32_t{get<uint16_t>(b, j)} << 16;
  return flushed(std::fma(flushed(get<float>(&left, 0)), flushed(get<float>(&right, 0)), flushed(sum)));
}

// The tile registers belong to a thread, and start out unconfigured.
struct Tile {
  int rows, row_bytes;
  char data[16][64];
};
inline thread_local Tile tiles[8];
inline bool tiles_permitted = false;  // by the operating system
inline bool tiles_miscount = false;   // a faulty unit

inline Tile& tile(int index) {
  if (!tiles_permitted || tiles[index].rows == 0) std::abort();
  return tiles[index];
}

// c[m][n] = add(c[m][n], row m of a, k, row k of b, n) for each word k
template <class T, class Add>
void multiply_tiles(int c_index, int a_index, int b_index, Add add) {
  Tile &c = tile(c_index), &a = tile(a_index), &b = tile(b_index);
  if (a.rows != c.rows || a.row_bytes != 4 * b.rows || b.row_bytes != c.row_bytes) std::abort();
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.row_bytes / 4; ++n) {
      T sum = get<T>(c.data[m], n) + (tiles_miscount && m == 15);
      for (int k = 0; k < b.rows; ++k) sum = add(sum, a.data[m], k, b.data[k], n);
      std::memcpy(c.data[m] + 4 * n, &sum, 4);
    }
  }
}

}  // namespace stand_in

inline __m256i _mm256_set1_epi16(short a) {
  return stand_in::build<int16_t, __m256i>([&](int) { return a; });
}

inline __m256i _mm256_add_epi16(__m256i a, __m256i b) {  // wraps round
  return stand_in::build<uint16_t, __m256i>(
      [&](int i) { return stand_in::get<uint16_t>(&a, i) + stand_in::get<uint16_t>(&b, i); });
}

inline __m256i _mm256_maddubs_epi16(__m256i a, __m256i b) {
  const auto product = [&](int i) { return stand_in::get<uint8_t>(&a, i) * stand_in::get<int8_t>(&b, i); };
  return stand_in::build<int16_t, __m256i>(
      [&](int i) { return std::clamp(product(2 * i) + product(2 * i + 1), -32768, 32767); });
}

inline __m256i _mm256_madd_epi16(__m256i a, __m256i b) {
  const auto product = [&](int i) { return stand_in::get<int16_t>(&a, i) * stand_in::get<int16_t>(&b, i); };
  return stand_in::build<int32_t, __m256i>([&](int i) { return product(2 * i) + product(2 * i + 1); });
}

inline __m256i _mm256_dpbusd_avx_epi32(__m256i sum, __m256i a, __m256i b) {
  return stand_in::dpbusd(sum, a, b);
}
inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) { return stand_in::dpbusd(sum, a, b); }

inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  using stand_in::add_product;
  return stand_in::build<float, __m512>([&](int i) {
    return add_product(add_product(sum[i], &a, 2 * i + 1, &b, 2 * i + 1), &a, 2 * i, &b, 2 * i);
  });
}

inline void _tile_release() { std::memset(stand_in::tiles, 0, sizeof stand_in::tiles); }

// Byte 0 is the palette, bytes 16 on are 16-bit row sizes, and bytes 48 on are row counts.
inline void _tile_loadconfig(const void* configuration) {
  if (stand_in::get<uint8_t>(configuration, 0) != 1) std::abort();
  for (int i = 0; i < 8; ++i)
    stand_in::tiles[i] = {
        stand_in::get<uint8_t>(configuration, 48 + i), stand_in::get<uint16_t>(configuration, 8 + i), {}};
}

inline void _tile_zero(int index) { std::memset(stand_in::tile(index).data, 0, 16 * 64); }

inline void _tile_loadd(int index, const void* from, int64_t stride) {
  stand_in::Tile& tile = stand_in::tile(index);
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(tile.data[row], static_cast<const char*>(from) + row * stride, tile.row_bytes);
}

inline void _tile_stream_loadd(int index, const void* from, int64_t stride) {
  _tile_loadd(index, from, stride);
}

inline void _tile_stored(int index, void* to, int64_t stride) {
  const stand_in::Tile& tile = stand_in::tile(index);
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, tile.data[row], tile.row_bytes);
}

inline void _tile_dpbsud(int c, int a, int b) {
  stand_in::multiply_tiles<int32_t>(c, a, b,
                                    [](int32_t sum, const char* left, int k, const char* right, int n) {
                                      return sum + stand_in::dot4<int8_t, uint8_t>(left, k, right, n);
                                    });
}

inline void _tile_dpbf16ps(int c, int a, int b) {
  using stand_in::add_product;
  stand_in::multiply_tiles<float>(c, a, b, [](float sum, const char* left, int k, const char* right, int n) {
    return add_product(add_product(sum, left, 2 * k, right, 2 * n), left, 2 * k + 1, right, 2 * n + 1);
  });
}
