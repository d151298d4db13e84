// AVX-512 without VNNI, as in the Skylake servers.
#include <immintrin.h>

#include "kernels.h"

namespace jaxaccel {
namespace {

#include "avx512-inl.h"

JA_INLINE Ints MultiplyBytes(Words w, Ints x) { return (Ints)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
JA_INLINE Ints MultiplyShorts(Words w, Ints x) { return (Ints)_mm512_madd_epi16((__m512i)w, (__m512i)x); }

JA_INLINE void StoreShorts(const Ints* q, int16_t* to) {
  for (int i = 0; i < kGroup / kLanes; ++i) {
    Store(to + i * kLanes, _mm512_cvtepi32_epi16(_mm512_shuffle_epi32((__m512i)q[i], _MM_PERM_DBCA)));
  }
}

#include "dot_pairs-inl.h"
#include "table-inl.h"

}  // namespace

extern constexpr Kernels kAvx512Bw = MakeKernels();

}  // namespace jaxaccel
