// A product in which each run of rows picks its own layer of a stack, as tokens pick experts.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "isa.h"
#include "ops.h"

namespace jaxaccel {
namespace {

// All the runs of one layer. Unless they are neighbours, they are copied together first, and their results back.
struct Group {
  WholeLayer layer;
  const int64_t* runs;
  int64_t run_count;
  bool is_copied;
  Matmul job;
};

struct Task {
  const Group* group;
  int64_t part;
  Range rows;
};

}  // namespace

bool RunGroupedMatmul(const Pool& pool, MatmulMode mode, const Stack& stack, const int32_t* picks, int64_t runs,
                      int64_t run_rows, const float* x, float* out) {
  const Kernels& kernels = ActiveKernels();
  const Geometry& sizes = stack.sizes;
  const MatmulParts parts = PartsOf(kernels.formats[sizes.format], mode, sizes);
  const bool transposed = mode == MatmulMode::kTransposed;
  const int64_t x_size = run_rows * (transposed ? sizes.outputs : sizes.inputs);
  const int64_t out_size = run_rows * (transposed ? sizes.inputs : sizes.outputs);

  std::vector<int64_t> order;
  for (int64_t run = 0; run < runs; ++run) {
    if (picks[run] >= 0 && picks[run] < stack.layers) {
      order.push_back(run);
    } else {
      std::fill_n(out + run * out_size, out_size, NAN);
    }
  }
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return picks[a] < picks[b]; });
  std::vector<Group> groups;
  int64_t copied = 0;
  for (const int64_t *first = order.data(), *end = first + order.size(), *next; first < end; first = next) {
    next = std::find_if(first, end, [&](int64_t run) { return picks[run] != picks[*first]; });
    groups.push_back({{}, first, next - first, next[-1] - *first >= next - first, {}});
    if (!stack.Open(picks[*first], groups.back().layer)) return false;
    copied += groups.back().is_copied ? next - first : 0;
  }

  const int64_t block_size = parts.rounds ? run_rows * sizes.groups * kernels.formats[sizes.format].block_bytes : 0;
  const Memory blocks = Allocate(order.size() * block_size);
  const Memory copies = Allocate(copied * (x_size + out_size) * sizeof(float));
  if (!blocks || !copies) return false;
  char* free_blocks = static_cast<char*>(blocks.get());
  float* free_copies = static_cast<float*>(copies.get());
  std::vector<Task> preparations, products;
  for (Group& group : groups) {
    const int64_t rows = group.run_count * run_rows;
    group.job = {group.layer, rows, x + *group.runs * x_size, out + *group.runs * out_size, free_blocks};
    free_blocks += group.run_count * block_size;
    if (group.is_copied) {
      group.job.x = free_copies;
      group.job.out = free_copies + group.run_count * x_size;
      free_copies = group.job.out + group.run_count * out_size;
    }
    const int64_t task_rows = RoundUp(CeilDiv(rows, CeilDiv(rows, kMaxTaskRows)), kernels.tile_rows);
    for (int64_t piece = 0; piece * task_rows < rows; ++piece) {
      if (group.is_copied || parts.rounds) preparations.push_back({&group, 0, Piece(piece, task_rows, rows)});
      for (int64_t part = 0; part < parts.count; ++part) {
        products.push_back({&group, part, Piece(piece, task_rows, rows)});
      }
    }
  }

  const int64_t x_width = x_size / run_rows, out_width = out_size / run_rows, prepared_by = preparations.size();
  const auto original_row = [&](const Group& group, int64_t row) {
    return group.runs[row / run_rows] * run_rows + row % run_rows;
  };
  const auto run = [&](int64_t number, void* scratch) {
    const auto& [group, part, rows] = number < prepared_by ? preparations[number] : products[number - prepared_by];
    const Matmul& job = group->job;
    if (number < prepared_by) {
      for (int64_t row = rows.begin; group->is_copied && row < rows.end; ++row) {
        std::copy_n(x + original_row(*group, row) * x_width, x_width, const_cast<float*>(job.x) + row * x_width);
      }
      if (parts.rounds) kernels.formats[sizes.format].quantize(job, rows, scratch);
      return;
    }
    parts.multiply(job, part, rows, scratch);
    const Range columns = Piece(part, parts.width, out_width);
    for (int64_t row = rows.begin; group->is_copied && row < rows.end; ++row) {
      const float* from = job.out + row * out_width;
      std::copy(from + columns.begin, from + columns.end, out + original_row(*group, row) * out_width + columns.begin);
    }
  };
  const int64_t cost = sizes.code_rows * sizes.outputs * 4 * static_cast<int64_t>(order.size()) * run_rows;
  return Run(pool, {prepared_by + static_cast<int64_t>(products.size()), prepared_by, cost, kMatmulScratchBytes, run});
}

}  // namespace jaxaccel
