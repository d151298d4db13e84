// Cutting a convolution into tasks: preparing its filter and images, the sums, and the program after them.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "epilogue.h"
#include "isa.h"
#include "ops.h"

namespace jaxaccel {
namespace {

// The rows or columns of the image, padding included, that any window reads.
Range Reach(const Window& window) {
  const int64_t last = (window.outputs - 1) * window.stride - window.padding + (window.taps - 1) * window.dilation;
  const int64_t first = StartOf(window, 0).position;
  return {first, first + (last - first * window.input_dilation) / window.input_dilation + 1};
}

// An image without negative values, such as a ReLU's, has all 255 steps above zero.
ImageScale ScaleFor(Extremes extremes) {
  // Zero must have a code of its own, which can cost a step.
  const float steps = extremes.lowest < 0 ? 254 : 255;
  const float scale = extremes.highest / steps - extremes.lowest / steps;
  if (!(scale > 0x1p-126f)) return {scale == scale ? 0 : scale, 0, 0};
  return {scale, 1 / scale, static_cast<int32_t>(std::ceil(-extremes.lowest / scale - 0.001f))};
}

class ConvolutionDriver {
 public:
  ConvolutionDriver(const Pool& pool, const Convolution& job) : pool_(pool), kernels_(ActiveKernels()) {
    static_cast<Convolution&>(plan_) = job;
  }

  bool Run() {
    const bool is_undilated = plan_.height.input_dilation == 1 && plan_.width.input_dilation == 1;
    const bool is_depthwise =
        plan_.groups == plan_.channels && plan_.groups == plan_.outputs && is_undilated && !plan_.rounds;
    if (!PrepareFilter() || (plan_.rounds && !FindScales())) return false;
    if (is_depthwise) {
      arithmetic_ = &kernels_.depthwise;
      return Multiply();
    }
    arithmetic_ = plan_.rounds ? &kernels_.byte_convolution : &kernels_.float_convolution;
    // Around a large code of zero, half of all pairs would be spilled.
    const bool has_small_codes = std::all_of(scales_.begin(), scales_.end(), [](ImageScale x) { return x.zero <= 64; });
    if (arithmetic_->saturates && !(has_small_codes && plan_.groups == 1 && plan_.channels % 4 == 0)) {
      arithmetic_ = &kernels_.exact_convolution;
    }
    if (!Pad()) return false;
    if (spills_ * kValuesPerSpill > plan_.images * plan_.rows * plan_.columns * plan_.channels) {
      arithmetic_ = &kernels_.exact_convolution;
      if (!Pad()) return false;
    }
    return Multiply();
  }

 private:
  int64_t Inputs() const { return plan_.height.taps * plan_.width.taps * (plan_.channels / plan_.groups); }

  bool PrepareFilter() {
    const int64_t panels = CeilDiv(plan_.outputs, kPanel);
    gains_.assign((panels + 1) * kPanel, 1.0f);
    plan_.weights = plan_.filter.floats;
    plan_.float_step = plan_.outputs;
    if (!plan_.filter.packed) return true;
    const Layer& layer = *plan_.filter.packed;
    const FormatKernels& format = kernels_.formats[layer.format];
    for (int64_t panel = 0; panel < panels; ++panel) format.gains(layer, panel, &gains_[panel * kPanel]);
    plan_.weights = layer.codes;
    plan_.code_rows = layer.code_rows;
    if (plan_.rounds && HasColumnCodes(kFormats[layer.format])) return true;

    plan_.code_rows = CeilDiv(layer.inputs, 4);
    filter_ = Allocate(4 * (plan_.rounds ? panels * plan_.code_rows * kPanel : layer.inputs * plan_.outputs));
    plan_.weights = filter_.get();
    const auto convert = [&](int64_t panel, void*) {
      if (plan_.rounds) {
        uint32_t* codes = static_cast<uint32_t*>(filter_.get()) + panel * plan_.code_rows * kPanel;
        format.to_codes(layer, panel, codes, &gains_[panel * kPanel]);
      } else {
        format.to_floats(layer, panel, static_cast<float*>(filter_.get()) + panel * kPanel, plan_.outputs);
      }
    };
    return filter_ && jaxaccel::Run(pool_, {panels, 0, 8 * layer.inputs * plan_.outputs, 0, convert});
  }

  bool FindScales() {
    constexpr int64_t kPiece = 16384;
    const int64_t size = plan_.height.inputs * plan_.width.inputs * plan_.channels, pieces = CeilDiv(size, kPiece);
    std::vector<Extremes> found(plan_.images * pieces);
    const auto search = [&](int64_t task, void*) {
      const Range piece = Piece(task % pieces, kPiece, size);
      found[task] = kernels_.find_extremes(plan_.x + task / pieces * size + piece.begin, piece.end - piece.begin);
    };
    if (!jaxaccel::Run(pool_, {plan_.images * pieces, 0, plan_.images * size * 4, 0, search})) return false;
    for (int64_t image = 0; image < plan_.images; ++image) {
      Extremes all{0, 0};
      for (int64_t piece = 0; piece < pieces && all.lowest == all.lowest; ++piece) {
        const Extremes next = found[image * pieces + piece];
        all = {std::min(next.lowest, all.lowest), std::max(next.highest, all.highest)};  // NaN wins as the first.
      }
      scales_.push_back(ScaleFor(all));
    }
    plan_.scales = scales_.data();
    return true;
  }

  bool Pad() {
    const Range rows = Reach(plan_.height), columns = Reach(plan_.width);
    const bool is_inside = rows.begin >= 0 && rows.end <= plan_.height.inputs &&
                           columns.begin >= 0 && columns.end <= plan_.width.inputs;
    if (is_inside && !plan_.rounds) {
      plan_.rows = plan_.height.inputs;
      plan_.columns = plan_.width.inputs;
      plan_.padded = const_cast<float*>(plan_.x);
      return true;
    }
    plan_.first_row = rows.begin;
    plan_.first_column = columns.begin;
    plan_.rows = rows.end - rows.begin;
    plan_.columns = columns.end - columns.begin;
    const int64_t count = plan_.images * plan_.rows, row_size = plan_.columns * plan_.channels;
    // An entry may read a few values past the last channel, with weights of zero.
    const int64_t bytes = count * row_size * arithmetic_->activation_bytes + 4;
    padded_ = nullptr;
    padded_ = Allocate(arithmetic_->saturates ? 2 * bytes + count * plan_.columns : bytes);
    if (!padded_) return false;
    plan_.padded = padded_.get();
    if (arithmetic_->saturates) {
      plan_.excess = static_cast<uint8_t*>(plan_.padded) + bytes;
      plan_.has_excess = reinterpret_cast<bool*>(plan_.excess + bytes);
    }
    spills_ = 0;
    const int64_t task_rows = CeilDiv(16384, row_size);
    const auto pad = [&](int64_t task, void*) {
      spills_ += arithmetic_->pad_rows(plan_, Piece(task, task_rows, count));
    };
    return jaxaccel::Run(pool_, {CeilDiv(count, task_rows), 0, count * row_size * 4, 0, pad});
  }

  bool Multiply() {
    const int64_t pixels = plan_.images * plan_.height.outputs * plan_.width.outputs, outputs = plan_.outputs;
    task_columns_ = outputs < 2 * kPanel ? outputs : kPanel;
    // A task lists its weights once for all its pixels, so it has many, as long as each thread gets a few tasks.
    const auto tasks_of = [&](int64_t columns, int64_t max_pixels) {
      return CeilDiv(outputs, columns) * CeilDiv(pixels, max_pixels);
    };
    int64_t max_pixels = std::min<int64_t>(kMaxTaskPixels, kTaskSums / task_columns_);
    while (max_pixels > 96 && tasks_of(task_columns_, max_pixels) < 4 * pool_.threads) max_pixels /= 2;
    const int64_t pieces = CeilDiv(pixels, max_pixels), column_blocks = CeilDiv(outputs, task_columns_);
    task_pixels_ = std::min<int64_t>(RoundUp(CeilDiv(pixels, pieces), 8), kMaxTaskPixels);
    const Epilogue epilogue(kernels_, plan_, std::move(gains_), task_columns_ == outputs ? task_pixels_ : 1);

    const size_t sum_bytes = RoundUp((task_pixels_ * task_columns_ + 2 * kPanel) * sizeof(float), 64);
    const double cost = 1.0 * pixels * outputs * (Inputs() + 16) / 4;
    const auto multiply = [&](int64_t task, void* scratch) {
      const Range rows = Piece(task / column_blocks, task_pixels_, pixels);
      const Range columns = Piece(task % column_blocks, task_columns_, outputs);
      float* sums = static_cast<float*>(scratch);
      arithmetic_->convolve(plan_, rows, columns, sums, static_cast<char*>(scratch) + sum_bytes);
      epilogue.Run(rows, columns, sums);
    };
    const int64_t task_spills = std::min<int64_t>(spills_, task_pixels_ * plan_.channels);
    const size_t kernel_bytes = arithmetic_->scratch_bytes ? arithmetic_->scratch_bytes(plan_, task_spills) : 0;
    const int64_t tasks = CeilDiv(pixels, task_pixels_) * column_blocks;
    const size_t scratch_bytes = sum_bytes + kernel_bytes;
    return jaxaccel::Run(pool_, {tasks, 0, static_cast<int64_t>(std::min(cost, 1e18)), scratch_bytes, multiply});
  }

  static constexpr int64_t kValuesPerSpill = 64;  // With fewer, the exact arithmetic is faster.
  static constexpr int64_t kTaskSums = 32768;  // They stay in the L2 cache.

  const Pool& pool_;
  const Kernels& kernels_;
  ConvolutionPlan plan_{};
  const ConvolutionKernels* arithmetic_ = nullptr;
  Memory filter_, padded_;
  std::vector<float> gains_;
  std::vector<ImageScale> scales_;
  std::atomic<int64_t> spills_{0};
  int64_t task_pixels_ = 0, task_columns_ = 0;
};

}  // namespace

bool RunConvolution(const Pool& pool, const Convolution& job) { return ConvolutionDriver(pool, job).Run(); }

}  // namespace jaxaccel
