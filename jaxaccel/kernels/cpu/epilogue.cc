#include "epilogue.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace jaxaccel {

Epilogue::Epilogue(const Kernels& kernels, const Convolution& job, std::vector<float> gains, int64_t max_joined)
    : kernels_(kernels), job_(job), operands_(job.after->operands, job.after->operands + job.operand_count),
      gains_(std::move(gains)) {
  is_plain_ = FindPlainSteps();
  JoinPixels(max_joined);
}

// Reads the program as arithmetic with a value for each channel, such as a bias and a BatchNorm, then the sum with a
// residual, and then a lower and an upper bound. Each may be missing.
bool Epilogue::FindPlainSteps() {
  const Program& program = *job_.after;
  const Instruction* at = program.begin;
  if (at++->op != Op::kEnd || at++->op != Op::kProduct) return false;
  const auto is_constant = [&] { return program.places[at->place].operand == Place::kNone; };
  const auto constant = [&] {
    float value;
    std::memcpy(&value, &program.places[at->place].bits, sizeof value);
    return value;
  };
  const auto operand = [&] { return operands_[program.places[at->place].operand]; };

  std::vector<float> gains = gains_, shifts(gains_.size()), values(job_.outputs);
  for (; at->op >= Op::kAdd && at->op <= Op::kDiv && (is_constant() || operand().row_step == 0); ++at) {
    const int32_t column = program.places[at->place].column;
    if (is_constant() || column == Place::kOnePerRow) {
      std::fill(values.begin(), values.end(), is_constant() ? constant() : *operand().data);
    } else {
      std::copy_n(operand().data + column, job_.outputs, values.begin());
    }
    const auto each = [&](auto change) {
      for (int64_t i = 0; i < job_.outputs; ++i) change(gains[i], shifts[i], values[i]);
    };
    if (at->op == Op::kAdd) each([](float&, float& shift, float x) { shift += x; });
    if (at->op == Op::kSub) each([](float&, float& shift, float x) { shift -= x; });
    if (at->op == Op::kSubFrom) each([](float& gain, float& shift, float x) { gain = -gain; shift = x - shift; });
    if (at->op == Op::kMul) each([](float& gain, float& shift, float x) { gain *= x; shift *= x; });
    if (at->op == Op::kDiv) each([](float& gain, float& shift, float x) { gain /= x; shift /= x; });
  }
  plain_ = {nullptr, nullptr, nullptr, -INFINITY, INFINITY};
  if (at->op == Op::kAdd && !is_constant() && operand().columns == job_.outputs) {
    plain_.residual = operand().data;
    ++at;
  }
  if (at->op == Op::kMax && is_constant() && !std::isnan(constant())) {
    plain_.lowest = constant();
    ++at;
  }
  if (at->op == Op::kMin && is_constant() && !std::isnan(constant())) {
    plain_.highest = constant();
    ++at;
  }
  // In another order, steps with values that are not finite could give another result.
  int64_t finite = 0;
  for (int64_t i = 0; i < job_.outputs; ++i) finite += std::isfinite(gains[i] + shifts[i]);
  if (at->op != Op::kEnd || finite < job_.outputs) return false;
  gains_ = std::move(gains);
  shifts_ = std::move(shifts);
  return true;
}

// The kernels work on blocks of up to a panel's width. So where pixels are narrow, they take several as one row, and
// what is the same for each pixel is repeated.
void Epilogue::JoinPixels(int64_t most) {
  const int64_t outputs = job_.outputs;
  // A program reads an operand of one column once for each row.
  const auto can_join = [&](const Operand& x) { return x.columns == 1 ? x.row_step == 0 : x.columns == outputs; };
  if (!is_plain_ && !std::all_of(operands_.begin(), operands_.end(), can_join)) return;
  const int64_t block = is_plain_ ? 16 : kPanel;
  joined_ = std::min(block / std::gcd(outputs, block), most);
  if (joined_ == 1) return;
  const auto repeated = [&](const float* values) {
    std::vector<float> result(joined_ * outputs + kPanel);
    for (int64_t i = 0; i < joined_; ++i) std::copy_n(values, outputs, &result[i * outputs]);
    return result;
  };
  gains_ = repeated(gains_.data());
  if (is_plain_) shifts_ = repeated(shifts_.data());
  for (Operand& x : operands_) {
    if (!is_plain_ && x.row_step == 0 && x.columns == outputs) x.data = repeats_.emplace_back(repeated(x.data)).data();
  }
}

void Epilogue::Run(Range pixels, Range columns, const float* sums) const {
  const int64_t count = pixels.end - pixels.begin, whole = count - count % joined_;
  RunRows(pixels.begin, whole / joined_, joined_, columns, sums);
  RunRows(pixels.begin + whole, 1, count - whole, columns, sums + whole * (columns.end - columns.begin));
}

void Epilogue::RunRows(int64_t first_pixel, int64_t rows, int64_t joined, Range columns, const float* sums) const {
  if (rows == 0 || joined == 0) return;
  const int64_t width = joined * (columns.end - columns.begin), step = joined * job_.outputs;
  const int64_t first = first_pixel * job_.outputs + columns.begin;
  if (is_plain_) {
    const float* residual = plain_.residual ? plain_.residual + first : nullptr;
    const PlainSteps steps{&gains_[columns.begin], &shifts_[columns.begin], residual, plain_.lowest, plain_.highest};
    return kernels_.run_plain_steps(steps, rows, width, sums, job_.out + first, step);
  }
  Operand operands[kMaxOperands];
  for (size_t i = 0; i < operands_.size(); ++i) {
    const Operand& x = operands_[i];
    operands[i] = {x.data + first_pixel * x.row_step, x.columns, x.row_step * joined};
  }
  Program program = *job_.after;
  program.operands = operands;
  kernels_.run_on_sums(program, rows, {columns.begin, columns.begin + width}, sums, &gains_[columns.begin],
                       job_.out + first, step);
}

}  // namespace jaxaccel
