// Any CPU: 128-bit vectors, in whatever instructions the compiler's baseline has.
#include "kernels.h"

namespace jaxaccel {
namespace {

constexpr int kLanes = 4, kTileRows = 4, kTileVectors = 2;

#include "vector-inl.h"

JA_INLINE Words LoadWidened(const uint16_t* from) { return __builtin_convertvector(Load<Halves>(from), Words); }
JA_INLINE Floats LoadHalves(const uint16_t* from) { return HalfBitsToFloats(LoadWidened(from)); }
JA_INLINE Floats LowHalves(Words bits) { return HalfBitsToFloats(bits); }
JA_INLINE void StoreHalves(uint16_t* to, Floats x) { Store(to, FloatsToHalfBits(x)); }

// Multiplies in 16-bit halves, which every vector unit can. Codes of up to 4 bits are summed there too.
template <int kBits>
struct Dot {
  typedef uint16_t Pairs __attribute__((vector_size(4 * kLanes)));
  using Activation = int16_t;  // each four in the order 0, 2, 1, 3
  struct Weights {
    Pairs even, odd;
  };
  static constexpr bool kNarrow = kBits <= 4;

  static JA_INLINE Ints AddHalves(Pairs p) { return ((Ints)((Words)p << 16) >> 16) + ((Ints)p >> 16); }

  static JA_INLINE void StoreActivations(const Ints* q, Activation* to) {
    for (int i = 0; i < kGroup; ++i) to[i] = static_cast<int16_t>(q[i / 4][i % 2 * 2 + i % 4 / 2]);
  }
  static JA_INLINE int32_t Start(int32_t sum, int offset) { return (-offset * sum) & (kNarrow ? 0xFFFF : -1); }
  static JA_INLINE Weights Prepare(Words codes) { return {(Pairs)codes & 255, (Pairs)codes >> 8}; }
  static JA_INLINE Ints Add(Ints sum, const Weights& w, const Activation* x, int quad) {
    const Pairs even = w.even * (Pairs)Splat(Load<int32_t>(x + 4 * quad));
    const Pairs odd = w.odd * (Pairs)Splat(Load<int32_t>(x + 4 * quad + 2));
    return kNarrow ? (Ints)((Pairs)sum + even + odd) : sum + AddHalves(even) + AddHalves(odd);
  }
  static JA_INLINE Ints Finish(Ints sum) { return kNarrow ? AddHalves((Pairs)sum) : sum; }
};

#include "table-inl.h"

}  // namespace

extern constexpr Kernels kPortable = MakeKernels();

}  // namespace jaxaccel
