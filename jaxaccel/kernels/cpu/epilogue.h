// The steps between a convolution's sums and its result.
#pragma once

#include <vector>

#include "kernels.h"

namespace jaxaccel {

class Epilogue {
 public:
  // `gains` multiply the sums of each channel, and go on for a panel past the last. Where each call of `Run` has all
  // the channels, `max_joined` is how many pixels it has at most, and else it is 1.
  Epilogue(const Kernels& kernels, const Convolution& job, std::vector<float> gains, int64_t max_joined);

  // Takes `sums[pixels, columns]`, which may be read for up to a panel past their end.
  void Run(Range pixels, Range columns, const float* sums) const;

 private:
  bool FindPlainSteps();
  void JoinPixels(int64_t most);
  void RunRows(int64_t first_pixel, int64_t rows, int64_t joined, Range columns, const float* sums) const;

  const Kernels& kernels_;
  const Convolution& job_;
  std::vector<Operand> operands_;
  std::vector<float> gains_, shifts_;
  std::vector<std::vector<float>> repeats_;
  PlainSteps plain_{};
  bool is_plain_;
  int64_t joined_ = 1;
};

}  // namespace jaxaccel
