// What each instruction set provides: pieces of arithmetic that neither allocate nor start threads.
#pragma once

#include "format.h"

namespace jaxaccel {

struct Range {
  int64_t begin, end;
};

struct Matmul {
  Layer layer;
  int64_t rows;
  const float* x;  // [rows, inputs], or [rows, outputs] when transposed
  float* out;      // [rows, outputs], or [rows, inputs] when transposed
  void* blocks;    // x in int8, `block_bytes` per row and group
};

constexpr int kMaxTaskRows = 192;                     // a task's sums then stay in the L2 cache
constexpr int kTransposedGroups = 8;                  // the groups of inputs that one transposed task produces
constexpr size_t kMatmulScratchBytes = 384 * 1024;

struct Attention {
  int64_t batch, queries, heads, slots, kv_heads, head_size;
  bool causal;
  float scale;
  Element element;         // of the keys and values
  const float* q;          // [batch, queries, heads, head_size]
  const void *k, *v;       // [batch, slots, kv_heads, head_size]
  const int32_t* lengths;  // [batch]
  float* out;              // as q
};

struct FormatKernels {
  size_t block_bytes;
  // Each takes rows that begin at a multiple of `tile_rows`, and at most kMaxTaskRows where there is a scratch.
  void (*quantize)(const Matmul&, Range rows);
  using Part = void (*)(const Matmul&, int64_t part, Range rows, void* scratch);
  Part int8_panel;  // null for weights that are floats
  Part float_panel, transposed_block;
};

struct Kernels {
  int tile_rows;
  FormatKernels formats[kFormatCount];
  // A row is one query of one of the heads that share `kv_head`. A call takes at most `attention_rows` of them.
  int attention_rows;
  size_t (*attention_scratch_bytes)(int64_t head_size);
  void (*attend)(const Attention&, int64_t sequence, int64_t kv_head, Range rows, void* scratch);
  void (*rms_norm)(const float* x, const float* weight, float* out, int64_t size, float epsilon);
};

extern const Kernels kPortable, kAvx2, kAvx512, kNeon;

}  // namespace jaxaccel
