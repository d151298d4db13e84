// What the AVX-512 paths with and without VNNI share.

// Of 32 registers: 4x4 sums, 4 of weights and 4 of the words that those are cut from.
constexpr int kLanes = 16, kTileRows = 4, kTileVectors = 4;

#include "vector-inl.h"

#ifdef JAXACCEL_EMULATE_AVX512
JA_INLINE Words LoadWidened(const uint16_t* from) { return __builtin_convertvector(Load<Halves>(from), Words); }
JA_INLINE Floats LoadHalves(const uint16_t* from) { return HalfBitsToFloats(LoadWidened(from)); }
JA_INLINE Floats LowHalves(Words bits) { return HalfBitsToFloats(bits); }
JA_INLINE void StoreHalves(uint16_t* to, Floats x) { Store(to, FloatsToHalfBits(x)); }
#else
JA_INLINE Words LoadWidened(const uint16_t* from) { return (Words)_mm512_cvtepu16_epi32(Load<__m256i>(from)); }
JA_INLINE Floats LoadHalves(const uint16_t* from) { return _mm512_cvtph_ps(Load<__m256i>(from)); }
JA_INLINE Floats LowHalves(Words bits) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)bits)); }
JA_INLINE void StoreHalves(uint16_t* to, Floats x) { Store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#endif

JA_INLINE void StoreBytes(const Ints* q, int8_t* to) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  for (int i = 0; i < kGroup / kLanes; ++i) Store(to + i * kLanes, __builtin_convertvector(q[i], Bytes));
}
