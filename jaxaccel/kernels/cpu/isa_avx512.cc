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

#include "avx512-inl.h"

#define JA_PAIR_PRODUCTS
JA_INLINE Ints AddPairProducts(Ints sum, Ints a, Ints b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

#define JA_QUAD_PRODUCTS
constexpr int kQuadShift = 0;
JA_INLINE Ints AddQuadProducts(Ints sum, Ints x, Ints w) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)w);
}

template <int kBits>
struct Dot {
  using Activation = int8_t;
  using Weights = Words;

  static JA_INLINE void StoreActivations(const Ints* q, Activation* to) { StoreBytes(q, to); }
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
