// Whole operations, split into tasks. Each returns false if memory ran out. Sizes are the caller's to check.
#pragma once

#include "kernels.h"
#include "parallel.h"
#include "stack.h"

namespace jaxaccel {

enum class MatmulMode { kInt8, kFloat, kTransposed };

// How the columns of a product are cut up, and what computes each part.
struct MatmulParts {
  FormatKernels::Part multiply;
  int64_t count, width;
  bool rounds;  // whether the rows must be quantized first
};
MatmulParts PartsOf(const FormatKernels& format, MatmulMode mode, const Geometry& sizes);

[[nodiscard]] bool RunMatmul(const Pool& pool, MatmulMode mode, const Layer& layer, int64_t rows, const float* x,
                             float* out);
// `runs` runs of rows, each with the layer that it picks. One that picks none of the stack's gets NaN.
[[nodiscard]] bool RunGroupedMatmul(const Pool& pool, MatmulMode mode, const Stack& stack, const int32_t* picks,
                                    int64_t runs, int64_t run_rows, const float* x, float* out);
[[nodiscard]] bool RunConvolution(const Pool& pool, const Convolution& job);
// Products that share their format, rows and input, which is the first one's and is rounded once. Sets their `blocks`.
[[nodiscard]] bool RunMatmuls(const Pool& pool, MatmulMode mode, Matmul* jobs, int64_t count);
// The same with int8 activations, between programs: the one before, and then one after each job.
[[nodiscard]] bool RunProducts(const Pool& pool, Matmul* jobs, int64_t count, const Program* programs);
// A program with no product after it.
[[nodiscard]] bool RunProgram(const Pool& pool, const Program& program, int64_t rows, int64_t width, float* out);
// With `append`, the job's queries and the end of its cache are written first.
[[nodiscard]] bool RunAttention(const Pool& pool, const Attention& job, const Append* append = nullptr);
[[nodiscard]] bool RunStridedAttention(const Pool& pool, const StridedAttention& job);
[[nodiscard]] bool RunRmsNorm(const Pool& pool, int64_t rows, int64_t size, const float* x, const float* weight,
                              float epsilon, float* out);

}  // namespace jaxaccel
