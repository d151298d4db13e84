// AVX-512 with VNNI.
#ifdef JAXACCEL_EMULATE_AVX512  // so that machines without it can test this file
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#else
#include <immintrin.h>
#endif

#include "kernels.h"

namespace jaxaccel {
namespace {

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

template <int kBits>
struct Dot {
  using Activation = int8_t;
  using Weights = Words;

  static JA_INLINE void StoreActivations(const Ints* q, Activation* to) {
    typedef int8_t Bytes __attribute__((vector_size(kLanes)));
    for (int i = 0; i < kGroup / kLanes; ++i) Store(to + i * kLanes, __builtin_convertvector(q[i], Bytes));
  }
  static JA_INLINE int32_t Start(int32_t sum, int offset) { return -offset * sum; }
  static JA_INLINE Weights Prepare(Words codes) { return codes; }
  static JA_INLINE Ints Add(Ints sum, Weights w, const Activation* x, int quad) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, _mm512_set1_epi32(Load<int32_t>(x + 4 * quad)));
  }
  static JA_INLINE Ints Finish(Ints sum) { return sum; }
};

#include "table-inl.h"

}  // namespace

extern constexpr Kernels kAvx512 = MakeKernels();

}  // namespace jaxaccel
