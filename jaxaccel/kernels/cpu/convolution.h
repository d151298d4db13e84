// A 2-D convolution with its channels last, and the program that follows it.
#pragma once

#include "format.h"
#include "program.h"

namespace jaxaccel {

// One spatial axis, with the meanings of `lax.conv_general_dilated`.
struct Window {
  int64_t inputs, outputs, taps;
  int64_t stride, dilation, input_dilation;
  int64_t padding;   // before the first input; it may be negative
  int64_t reversed;  // whether the filter's last tap comes first
  int64_t tap_step;  // between the taps' rows in the weight's matrix
};

// A filter is a matrix, with a column for each output channel.
struct Filter {
  const Layer* packed;  // or null
  const float* floats;  // if it is not packed
  int64_t channel_step;  // between the input channels' rows
};

struct Convolution {
  int64_t images, channels, outputs, groups;
  Window height, width;
  Filter filter;
  bool rounds;           // whether each image is rounded to 8 bits, which needs a packed filter
  const float* x;        // [images, height.inputs, width.inputs, channels]
  float* out;            // [images, height.outputs, width.outputs, outputs]
  const Program* after;  // takes a row for each output pixel
  int64_t operand_count;
};

// With more inputs for one output, a sum of 8-bit products might not fit an int32.
constexpr int64_t kMaxRoundedInputs = 65536;

// What follows is the kernels' view of a convolution, which `convolution.cc` works out.

// Where a window begins in the padded image. Under an input dilation, its phase says which taps meet an input.
struct WindowStart {
  int64_t position, phase;
};

static constexpr WindowStart StartOf(const Window& window, int64_t output) {
  const int64_t place = output * window.stride - window.padding, step = window.input_dilation;
  const int64_t phase = (place % step + step) % step;
  return {(place - phase) / step, phase};
}

// A value is `(code - zero) * scale`, with a code from 0 to 255.
struct ImageScale {
  float scale, inverse;
  int32_t zero;
};

struct Extremes {
  float lowest, highest;  // NaN if any value is
};

struct ConvolutionPlan : Convolution {
  int64_t first_row, first_column;  // of the padded image, counted from the image's own
  int64_t rows, columns;            // of the padded image
  void* padded;                     // [images, rows, columns, channels], as the arithmetic takes them
  uint8_t* excess;                  // as `padded`: what an arithmetic that can saturate has taken off
  bool* has_excess;                 // [images, rows, columns]
  const ImageScale* scales;
  // Where `rounds`, 8-bit codes in panels. Otherwise floats, whose rows lie `float_step` apart.
  const void* weights;
  int64_t code_rows, float_step;
};

// What most often follows a convolution, in a form that needs no program:
// `clamp(sum * gain + shift + residual, lowest, highest)`, with a gain and a shift for each channel.
struct PlainSteps {
  const float *gains, *shifts;
  const float* residual;  // or null
  float lowest, highest;
};

constexpr int kMaxTaskPixels = 512;

}  // namespace jaxaccel
