// What each instruction set provides: pieces of arithmetic that neither allocate nor start threads.
#pragma once

#include "convolution.h"
#include "format.h"
#include "program.h"
#include "strided_attention.h"

namespace jaxaccel {

struct Range {
  int64_t begin, end;
};

// Piece `index`, when `total` things are cut into pieces of `size`.
static constexpr Range Piece(int64_t index, int64_t size, int64_t total) {
  return {index * size, Min((index + 1) * size, total)};
}

struct Matmul {
  Layer layer;
  int64_t rows;
  const float* x;  // [rows, inputs], or [rows, outputs] when transposed
  float* out;      // [rows, outputs], or [rows, inputs] when transposed
  void* blocks;    // x in int8, `block_bytes` per row and group
  // With int8 activations only:
  const Program* before = nullptr;  // computes each row, in place of x
  const Program* after = nullptr;   // computes the output from the product
  float* kept_input = nullptr;      // [rows, inputs], for the results of `before`
  bool rotated = false;             // whether a row, of at most kMaxInputs, is rotated before it is rounded
};

constexpr int kMaxTaskRows = 192;                     // a task's sums then stay in the L2 cache
constexpr int kTransposedGroups = 8;                  // the groups of inputs that one transposed task produces
constexpr size_t kMatmulScratchBytes = 384 * 1024;
static_assert(kMaxInputs * sizeof(float) <= kMatmulScratchBytes);

// Attention in our own layouts, which runs as a StridedAttention.
struct Attention {
  int64_t batch, queries, heads, slots, kv_heads, head_size;
  bool causal;
  float scale;
  Element element;         // of the keys and values
  const float* q;          // [batch, queries, heads, head_size]
  const void *k, *v;       // [batch, slots, kv_heads, head_size], or `by_head` [batch, kv_heads, slots, head_size]
  const int32_t* lengths;  // [batch]
  float* out;              // as q
  bool by_head = false;
  int64_t window = 0;  // as in StridedAttention
};

// New positions that are rotated and written to a cache `by_head` of float16, before they attend to it.
struct Append {
  const float* qkv;        // [batch, queries, heads + 2 * kv_heads, head_size]
  const float *cos, *sin;  // [batch, queries, pairs]
  int64_t pairs;
  float* q;                // where the rotated queries go
  uint16_t *k, *v;
};

struct FormatKernels {
  size_t block_bytes;
  // Each takes rows that begin at a multiple of `tile_rows`, and at most kMaxTaskRows where there is a scratch.
  void (*quantize)(const Matmul&, Range rows, void* scratch);
  using Part = void (*)(const Matmul&, int64_t part, Range rows, void* scratch);
  Part int8_panel;  // null for weights that are floats
  Part float_panel, transposed_block;
  // For convolutions, as `filter-inl.h` describes them.
  void (*gains)(const Layer&, int64_t panel, float* gains);
  void (*to_floats)(const Layer&, int64_t panel, float* to, int64_t step);
  void (*to_codes)(const Layer&, int64_t panel, uint32_t* to, float* gains);
};

// All but `convolve` are empty for a kernel that reads the image where it lies.
struct ConvolutionKernels {
  size_t activation_bytes;
  bool saturates;
  int64_t (*pad_rows)(const ConvolutionPlan&, Range rows);
  size_t (*scratch_bytes)(const Convolution&, int64_t spills);
  void (*convolve)(const ConvolutionPlan&, Range pixels, Range columns, float* sums, void* scratch);
};

struct Kernels {
  int tile_rows;
  FormatKernels formats[kFormatCount];
  // A row is one query of one of the heads that share a group's keys. `attention_rows` of them fill the registers.
  int attention_rows;
  size_t (*attention_scratch_bytes)(const StridedAttention&);
  void (*attend)(const StridedAttention&, int64_t group, Range rows, void* scratch);
  void (*append)(const Attention&, const Append&, int64_t sequence, int64_t query, void* scratch);
  void (*run_on_rows)(const Program&, Range rows, int64_t width, float* out);
  void (*rms_norm)(const float* x, const float* weight, float* out, int64_t size, float epsilon);
  void (*run_on_sums)(const Program&, int64_t rows, Range columns, const float* sums, const float* gains, float* out,
                      int64_t out_step);
  Extremes (*find_extremes)(const float* x, int64_t count);
  void (*run_plain_steps)(const PlainSteps&, int64_t rows, int64_t width, const float* sums, float* out, int64_t step);
  // The first two give the same sums. If the first can saturate, it needs one group of whole quads of channels.
  ConvolutionKernels byte_convolution, exact_convolution, float_convolution, depthwise;
};

// Whether a stream that is read once should be prefetched into the L1 cache. On a Zen 5 the loops by themselves are a
// tenth faster that way. Other CPUs fetch into the L2 cache, which can wait for many more lines at once.
extern const bool kStreamsToL1;

extern const Kernels kPortable, kAvx2, kAvx512Bw, kAvx512, kNeon;

}  // namespace jaxaccel
