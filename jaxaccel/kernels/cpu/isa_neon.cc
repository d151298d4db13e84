// 64-bit Arm with the dot-product extension.
#include <arm_neon.h>

#include "kernels.h"

namespace jaxaccel {
namespace {

// Of 32 registers: 4x4 sums, 4 of weights, 4 of the words that those are cut from, and 4 of activations.
constexpr int kLanes = 4, kTileRows = 4, kTileVectors = 4;

#include "vector-inl.h"

JA_INLINE Words LoadWidened(const uint16_t* from) { return (Words)vmovl_u16(vld1_u16(from)); }
JA_INLINE Floats LoadHalves(const uint16_t* from) { return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
JA_INLINE Floats LowHalves(Words bits) {
  return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)bits)));
}
JA_INLINE void StoreHalves(uint16_t* to, Floats x) { Store(to, vcvt_f16_f32((float32x4_t)x)); }

#define JA_QUAD_PRODUCTS
constexpr int kQuadShift = 128;
JA_INLINE Ints AddQuadProducts(Ints sum, Ints x, Ints w) {
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)w);
}

template <int kBits>
struct Dot {
  using Activation = int8_t;
  using Weights = int8x16_t;
  // Both operands of the instruction are signed, so 8-bit codes are moved down by this much.
  static constexpr int kShift = kBits == 8 ? 128 : 0;

  static JA_INLINE void StoreActivations(const Ints* q, Activation* to) {
    for (int i = 0; i < kGroup / kLanes; i += 2) {
      vst1_s8(to + i * kLanes, vmovn_s16(vcombine_s16(vmovn_s32((int32x4_t)q[i]), vmovn_s32((int32x4_t)q[i + 1]))));
    }
  }
  static JA_INLINE int32_t Start(int32_t sum, int offset) { return (kShift - offset) * sum; }
  static JA_INLINE Weights Prepare(Words codes) { return (int8x16_t)(codes ^ (kShift * 0x01010101u)); }
  static JA_INLINE Ints Add(Ints sum, Weights w, const Activation* x, int quad) {
    const int8x16_t four_quads = vld1q_s8(x + quad / 4 * 16);
    switch (quad % 4) {  // the lane must be a literal; unrolling removes the branch
      case 0: return (Ints)vdotq_laneq_s32((int32x4_t)sum, w, four_quads, 0);
      case 1: return (Ints)vdotq_laneq_s32((int32x4_t)sum, w, four_quads, 1);
      case 2: return (Ints)vdotq_laneq_s32((int32x4_t)sum, w, four_quads, 2);
      default: return (Ints)vdotq_laneq_s32((int32x4_t)sum, w, four_quads, 3);
    }
  }
  static JA_INLINE Ints Finish(Ints sum) { return sum; }
};

#include "table-inl.h"

}  // namespace

extern constexpr Kernels kNeon = MakeKernels();

}  // namespace jaxaccel
