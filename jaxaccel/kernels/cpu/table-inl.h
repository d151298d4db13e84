// Compiles every kernel for one instruction set. Its file has defined:
//
//   kLanes, kTileRows, kTileVectors   the vector width, and the tile of sums that fits its registers
//   LoadWidened, LoadHalves           uint16 and float16 in memory to 32-bit lanes
//   LowHalves                         the float16 in the low half of each lane
//   StoreHalves                       floats to float16 in memory, rounded to nearest
//   AddPairProducts                   with JA_PAIR_PRODUCTS: adds the products of each lane's two int16 to its int32
//   AddQuadProducts                   with JA_QUAD_PRODUCTS: the same for four bytes, where the weights are signed and
//                                     `kQuadShift` has been taken off the unsigned activations
//   Dot<bits>                         the sum of code * activation over a group, four inputs (a quad) at a time:
//     Activation, StoreActivations      how a group's int8 activations are kept
//     Start                             the value that sums begin at, which cancels the offset of the codes
//     Weights, Prepare                  four one-byte codes per lane, in the form that Add takes
//     Add, Finish                       one quad onto the sums; the sums as int32

constexpr int kStrip = kTileVectors * kLanes;  // the columns of a tile

#include "math-inl.h"
#include "hadamard-inl.h"
#include "program-inl.h"
#include "norm-inl.h"
#include "panel-inl.h"
#include "gemm-inl.h"
#include "matmul_int8-inl.h"
#include "matmul_channel-inl.h"
#include "matmul_float-inl.h"
#include "filter-inl.h"
#include "convolution_arithmetic-inl.h"
#include "convolution_images-inl.h"
#include "convolution-inl.h"
#include "epilogue-inl.h"
#include "depthwise-inl.h"
#include "attention-inl.h"
#include "attention_append-inl.h"

template <class Arithmetic>
constexpr ConvolutionKernels ConvolutionWith() {
  using Kernel = Convolver<Arithmetic>;
  return {sizeof(typename Arithmetic::Activation), Arithmetic::kSaturates, PadRows<Arithmetic>,
          Kernel::ScratchBytes, Kernel::Convolve};
}

template <int kFormat = 0>
constexpr Kernels MakeKernels() {
  if constexpr (kFormat == kFormatCount) {
    return {kTileRows, {}, kStrip, AttentionScratchBytes, Attend, AppendPosition, RunOnRows, RmsNorm, RunOnSums,
            FindExtremes, RunPlainSteps, ConvolutionWith<ByteArithmetic>(),
            ConvolutionWith<ExactArithmetic>(), ConvolutionWith<FloatArithmetic>(),
            {0, false, nullptr, nullptr, Depthwise::Convolve}};
  } else {
    Kernels kernels = MakeKernels<kFormat + 1>();
    FormatKernels& format = kernels.formats[kFormat];
    format.float_panel = MultiplyFloatPanel<kFormat>;
    format.gains = FilterPanel<kFormat>::Gains;
    format.to_floats = FilterPanel<kFormat>::ToFloats;
    format.to_codes = FilterPanel<kFormat>::ToCodes;
    format.transposed_block = MultiplyTransposed<kFormat>;
    if constexpr (kFormats[kFormat].element == Element::kCode) {
      using Int8 = std::conditional_t<HasColumnCodes(kFormats[kFormat]), ChannelMatmul<kFormat>, Int8Matmul<kFormat>>;
      format.block_bytes = Int8::kBlockBytes;
      format.quantize = Int8::Quantize;
      format.int8_panel = Int8::MultiplyPanel;
    }
    return kernels;
  }
}
