// AVX2, with FMA and F16C.
#include <immintrin.h>

#include "kernels.h"

namespace jaxaccel {
namespace {

// Of 16 registers: 4x2 sums, 2 or 4 of weights, and the rest for activations and products.
constexpr int kLanes = 8, kTileRows = 4, kTileVectors = 2;

#include "vector-inl.h"

JA_INLINE Words LoadWidened(const uint16_t* from) { return (Words)_mm256_cvtepu16_epi32(Load<__m128i>(from)); }
JA_INLINE Floats LoadHalves(const uint16_t* from) { return _mm256_cvtph_ps(Load<__m128i>(from)); }
JA_INLINE Floats LowHalves(Words bits) {
  const __m256i low = (__m256i)(bits & 0xFFFF);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
JA_INLINE void StoreHalves(uint16_t* to, Floats x) { Store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

// Keeps a chain of additions in its order. Regrouped, all its products are live at once and spill.
JA_INLINE Ints Pinned(__m256i value) {
  asm("" : "+x"(value));
  return (Ints)value;
}

JA_INLINE __m256i Broadcast(const void* four_bytes) { return _mm256_set1_epi32(Load<int32_t>(four_bytes)); }

// Up to 4 bits: a whole group is summed in 16-bit halves, each at most 16 * 15 * 127, and widened once.
// Up to 6: each quad is widened.
template <int kBits>
struct Dot {
  static_assert(kBits <= 6);
  static constexpr bool kNarrow = kBits <= 4;
  using Activation = int8_t;
  using Weights = __m256i;

  static JA_INLINE void StoreActivations(const Ints* q, Activation* to) {
    const auto pack = [q](int i) { return _mm256_packs_epi32((__m256i)q[i], (__m256i)q[i + 1]); };
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    Store(to, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(pack(0), pack(2)), order));
  }
  // The low half takes the whole correction. It may wrap on the way, but ends within 8 * 32 * 127.
  static JA_INLINE int32_t Start(int32_t sum, int offset) { return (-offset * sum) & (kNarrow ? 0xFFFF : -1); }
  static JA_INLINE Weights Prepare(Words codes) { return (__m256i)codes; }
  static JA_INLINE Ints Add(Ints sum, Weights w, const Activation* x, int quad) {
    const __m256i pairs = _mm256_maddubs_epi16(w, Broadcast(x + 4 * quad));
    return Pinned(kNarrow ? _mm256_add_epi16((__m256i)sum, pairs) : _mm256_add_epi32((__m256i)sum, Widened(pairs)));
  }
  static JA_INLINE Ints Finish(Ints sum) { return kNarrow ? (Ints)Widened((__m256i)sum) : sum; }
  static JA_INLINE __m256i Widened(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
};

// Two 8-bit products would saturate the byte instruction, so both sides are widened to 16 bits first.
template <>
struct Dot<8> {
  using Activation = int16_t;  // each four in the order 0, 2, 1, 3
  struct Weights {
    __m256i even, odd;
  };

  static JA_INLINE void StoreActivations(const Ints* q, Activation* to) {
    for (int i = 0; i < 4; i += 2) {
      const __m256i packed = _mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)q[i], (__m256i)q[i + 1]), 0xD8);
      Store(to + i * kLanes, _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(packed, 0xD8), 0xD8));
    }
  }
  static JA_INLINE int32_t Start(int32_t sum, int offset) { return -offset * sum; }
  static JA_INLINE Weights Prepare(Words codes) {
    return {(__m256i)(codes & 0x00FF00FF), _mm256_srli_epi16((__m256i)codes, 8)};
  }
  static JA_INLINE Ints Add(Ints sum, const Weights& w, const Activation* x, int quad) {
    sum = Pinned(_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16(w.even, Broadcast(x + 4 * quad))));
    return Pinned(_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16(w.odd, Broadcast(x + 4 * quad + 2))));
  }
  static JA_INLINE Ints Finish(Ints sum) { return sum; }
};

#include "table-inl.h"

}  // namespace

extern constexpr Kernels kAvx2 = MakeKernels();

}  // namespace jaxaccel
