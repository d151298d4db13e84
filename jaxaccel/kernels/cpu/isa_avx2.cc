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

JA_INLINE Ints MultiplyBytes(Words w, Ints x) { return (Ints)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
JA_INLINE Ints MultiplyShorts(Words w, Ints x) { return (Ints)_mm256_madd_epi16((__m256i)w, (__m256i)x); }

JA_INLINE __m256i Packed(const Ints* q) { return _mm256_packs_epi32((__m256i)q[0], (__m256i)q[1]); }

JA_INLINE void StoreBytes(const Ints* q, int8_t* to) {
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  Store(to, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(Packed(q), Packed(q + 2)), order));
}

JA_INLINE void StoreShorts(const Ints* q, int16_t* to) {
  for (int i = 0; i < 4; i += 2) {
    const __m256i packed = _mm256_permute4x64_epi64(Packed(q + i), 0xD8);
    Store(to + i * kLanes, _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(packed, 0xD8), 0xD8));
  }
}

#include "dot_pairs-inl.h"
#include "table-inl.h"

}  // namespace

extern constexpr Kernels kAvx2 = MakeKernels();

}  // namespace jaxaccel
