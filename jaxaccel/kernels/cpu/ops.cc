#include "ops.h"

#include "isa.h"

namespace jaxaccel {
namespace {

// The job and its own panel, when the panels of all the jobs are numbered through.
std::pair<const Matmul*, int64_t> Locate(const Matmul* jobs, int64_t count, int64_t panel) {
  for (; count > 1 && panel >= jobs->layer.panels; --count) panel -= jobs++->layer.panels;
  return {jobs, panel};
}

}  // namespace

MatmulParts PartsOf(const FormatKernels& format, MatmulMode mode, const Geometry& sizes) {
  constexpr int64_t kInputs = kTransposedGroups * kGroup;
  if (mode == MatmulMode::kTransposed) return {format.transposed_block, CeilDiv(sizes.inputs, kInputs), kInputs, false};
  const bool rounds = mode == MatmulMode::kInt8 && format.int8_panel;
  return {rounds ? format.int8_panel : format.float_panel, sizes.panels, kPanel, rounds};
}

bool RunMatmul(const Pool& pool, MatmulMode mode, const Layer& layer, int64_t rows, const float* x, float* out) {
  Matmul job{layer, rows, x, out, nullptr};
  return RunMatmuls(pool, mode, &job, 1);
}

bool RunMatmuls(const Pool& pool, MatmulMode mode, Matmul* jobs, int64_t count) {
  const Layer& layer = jobs->layer;
  const int64_t rows = jobs->rows;
  if (rows == 0) return true;
  const Kernels& kernels = ActiveKernels();
  const FormatKernels& format = kernels.formats[layer.format];
  const MatmulParts first = PartsOf(format, mode, layer);
  const bool int8 = first.rounds;
  const Memory blocks = Allocate(int8 ? rows * layer.groups * format.block_bytes : 0);
  if (!blocks) return false;
  int64_t panels = 0, outputs = 0;
  for (Matmul* job = jobs; job < jobs + count; ++job) {
    job->blocks = blocks.get();
    panels += job->layer.panels;
    outputs += job->layer.outputs;
  }

  const int64_t parts = mode == MatmulMode::kTransposed ? first.count : panels;
  // Rows are cut to fit the scratch, and further, down to 32, while that is needed to give each thread a few tasks.
  const int64_t wanted = Min(CeilDiv(4 * pool.threads, Max(parts, 1)), rows / 32);
  const int64_t task_rows = RoundUp(CeilDiv(rows, Max(CeilDiv(rows, kMaxTaskRows), wanted)), kernels.tile_rows);
  const int64_t quantized_rows = 2 * kernels.tile_rows, quantizers = int8 ? CeilDiv(rows, quantized_rows) : 0;
  const int64_t bytes = layer.code_rows * outputs * 4;

  return Run(pool, {quantizers + parts * CeilDiv(rows, task_rows), quantizers, bytes * (int8 ? rows : 2 * rows),
                    kMatmulScratchBytes, [&](int64_t task, void* scratch) {
                      if (task < quantizers) return format.quantize(*jobs, Piece(task, quantized_rows, rows), scratch);
                      task -= quantizers;
                      const auto [job, part] = Locate(jobs, count, task % parts);
                      first.multiply(*job, part, Piece(task / parts, task_rows, rows), scratch);
                    },
                    [jobs, count](int64_t task) {
                      const auto [job, panel] = Locate(jobs, count, task);
                      return reinterpret_cast<uintptr_t>(job->layer.codes) + panel * job->layer.code_rows * kPanel * 4;
                    },
                    int8 && rows <= task_rows ? layer.code_rows * kPanel * 4 : 0});
}

bool RunProducts(const Pool& pool, Matmul* jobs, int64_t count, const Program* programs) {
  // Programs that compute nothing are not run.
  const Instruction* only = programs->Only();
  const Place* input = only && only->op == Op::kLoad ? programs->places + only->place : nullptr;
  const bool is_x = input && input->operand != Place::kNone && input->column == 0 && !jobs->kept_input &&
                    (jobs->rows == 1 || programs->operands[input->operand].row_step == jobs->layer.inputs);
  jobs->x = is_x ? programs->operands[input->operand].data : nullptr;
  jobs->before = is_x ? nullptr : programs;
  for (int64_t i = 0; i < count; ++i) {
    only = programs[i + 1].Only();
    jobs[i].after = only && only->op == Op::kProduct ? nullptr : &programs[i + 1];
  }
  return RunMatmuls(pool, MatmulMode::kInt8, jobs, count);
}

bool RunProgram(const Pool& pool, const Program& program, int64_t rows, int64_t width, float* out) {
  const Kernels& kernels = ActiveKernels();
  constexpr int64_t kRows = 16;
  return Run(pool, {CeilDiv(rows, kRows), 0, rows * width * 4, 0, [&](int64_t task, void*) {
                      kernels.run_on_rows(program, Piece(task, kRows, rows), width, out + task * kRows * width);
                    }});
}

namespace {

StridedAttention WithStrides(const Attention& dense) {
  const int64_t size = dense.head_size, sharing = dense.heads / dense.kv_heads;
  const int64_t query = dense.heads * size, sequence = dense.queries * query;
  const int64_t cache = dense.slots * dense.kv_heads * size;
  const int64_t slot = dense.by_head ? size : dense.kv_heads * size;
  const int64_t kv_head = dense.by_head ? dense.slots * size : size;
  StridedAttention job;
  // The steps are those of q, k, v, the bias, the mask, the result and the lengths.
  job.AddOuterAxis({dense.batch, {sequence, cache, cache, 0, 0, sequence, 1}});
  job.AddOuterAxis({dense.kv_heads, {sharing * size, kv_head, kv_head, 0, 0, sharing * size}});
  job.AddOuterAxis({sharing, {size, 0, 0, 0, 0, size}});
  job.queries = {dense.queries, {query, 0, 0, 0, 0, query}};
  job.keys = {dense.slots, {0, slot, slot}};
  job.key_features = {size, {1, 1}};
  job.value_features = {size, {0, 0, 1, 0, 0, 1}};
  job.q = dense.q;
  job.k = dense.k;
  job.v = dense.v;
  job.k_element = job.v_element = dense.element;
  job.out = dense.out;
  job.scale = dense.scale;
  job.lengths = dense.lengths;
  job.causal = dense.causal;
  job.window = dense.window;
  return job;
}

// Runs `prepare` for each of `preparers` tasks, and then the attention. A group has about `keys` live keys.
template <class Prepare>
bool RunAttentionAfter(const Pool& pool, const StridedAttention& job, int64_t keys, int64_t preparers,
                       Prepare prepare) {
  const Kernels& kernels = ActiveKernels();
  const int64_t rows = job.queries.size * job.sharing.size, groups = job.groups.size;
  // Heads that share keys are parted only where threads would else be idle, since each piece reads all the keys.
  const int64_t strip = Min(kernels.attention_rows, CeilDiv(rows, Max(pool.threads / groups, 1)));
  // A task rounds keys and values once for all its strips, so it has as many as leave each thread a few tasks.
  const int64_t piece_rows = job.rounded ? RoundUp(CeilDiv(rows, CeilDiv(4 * pool.threads, groups)), strip) : strip;
  const int64_t pieces = CeilDiv(rows, piece_rows);
  const double cost = (keys + 64.0) * groups * (job.key_features.size + job.value_features.size) / 2 * (8 + rows);

  return Run(pool, {preparers + groups * pieces, preparers, static_cast<int64_t>(cost < 1e18 ? cost : 1e18),
                    kernels.attention_scratch_bytes(job), [&](int64_t task, void* scratch) {
                      if (task < preparers) return prepare(task, scratch);
                      task -= preparers;
                      // Late queries see the most keys, so they go first and the short tasks fill the gaps.
                      kernels.attend(job, task / pieces, Piece(pieces - 1 - task % pieces, piece_rows, rows), scratch);
                    }});
}

}  // namespace

bool RunStridedAttention(const Pool& pool, const StridedAttention& job) {
  return RunAttentionAfter(pool, job, job.keys.size, 0, [](int64_t, void*) {});
}

bool RunAttention(const Pool& pool, const Attention& job, const Append* append) {
  const Kernels& kernels = ActiveKernels();
  const int64_t positions = append ? job.batch * job.queries : 0;
  int64_t live = 0;
  for (int64_t sequence = 0; sequence < job.batch; ++sequence) live += Min(job.lengths[sequence], job.slots);
  const auto write = [&](int64_t task, void* scratch) {
    for (Range at = Piece(task, 16, positions); at.begin < at.end; ++at.begin) {
      kernels.append(job, *append, at.begin / job.queries, at.begin % job.queries, scratch);
    }
  };
  return RunAttentionAfter(pool, WithStrides(job), live / job.batch, CeilDiv(positions, 16), write);
}

bool RunRmsNorm(const Pool& pool, int64_t rows, int64_t size, const float* x, const float* weight, float epsilon,
                float* out) {
  const Kernels& kernels = ActiveKernels();
  constexpr int64_t kRows = 16;
  return Run(pool, {CeilDiv(rows, kRows), 0, rows * size * 4, 0, [&](int64_t task, void*) {
                      const Range piece = Piece(task, kRows, rows);
                      for (int64_t row = piece.begin; row < piece.end; ++row) {
                        kernels.rms_norm(x + row * size, weight, out + row * size, size, epsilon);
                      }
                    }});
}

}  // namespace jaxaccel
