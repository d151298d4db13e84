// The XLA entry point of a convolution with a program after it.
#include <cstring>

#include "ffi.h"

namespace jaxaccel {
namespace {

using Images = ffi::BufferR4<ffi::F32>;
constexpr int64_t kLargestSetting = 1 << 24;

// `settings` are the fields of a `Window` from `taps` on.
bool ReadWindow(const int64_t* settings, int64_t inputs, int64_t outputs, Window& window) {
  window = {inputs, outputs, settings[0], settings[1], settings[2], settings[3], settings[4], settings[5], settings[6]};
  for (const int64_t count : {window.taps, window.stride, window.dilation, window.input_dilation, window.tap_step}) {
    if (count < 1 || count > kLargestSetting) return false;
  }
  return std::abs(window.padding) <= kLargestSetting && inputs >= 1 && inputs <= INT32_MAX && outputs <= INT32_MAX;
}

double PaddedSize(const Window& window) {
  return (1.0 * window.outputs * window.stride + 1.0 * window.taps * window.dilation) / window.input_dilation + 2;
}

// Whether the taps and channels number the filter's rows through, in some order.
bool FillsRows(const Convolution& job) {
  std::pair<int64_t, int64_t> axes[] = {{job.height.tap_step, job.height.taps}, {job.width.tap_step, job.width.taps},
                                        {job.filter.channel_step, job.channels / job.groups}};
  std::sort(std::begin(axes), std::end(axes));
  double expected = 1;
  for (const auto& [step, size] : axes) {
    if (size > 1 && step != expected) return false;
    expected *= size;
  }
  return expected <= INT32_MAX;
}

// `buffers` are the program's operands, and then a matrix of floats or, with a format, a packed weight.
ffi::Error ConvolutionCall(ffi::ThreadPool pool, Images x, ffi::RemainingArgs buffers, ffi::Result<Images> out,
                           std::string_view format, bool rounds, int64_t groups, int64_t channel_step,
                           ffi::Span<const int64_t> windows, ffi::Span<const int32_t> code) {
  if (out->element_count() == 0) return ffi::Error::Success();
  const Dims x_dims = x.dimensions(), out_dims = out->dimensions();
  Convolution job{x_dims[0], x_dims[3], out_dims[3], groups, {}, {}, {nullptr, nullptr, channel_step}, rounds,
                  x.typed_data(), out->typed_data(), nullptr, 0};
  const bool fits = out_dims[0] == job.images && job.channels >= 1 && groups >= 1 && job.channels % groups == 0 &&
                    job.outputs % groups == 0 && channel_step >= 1 && channel_step <= kLargestSetting &&
                    windows.size() == 14 && ReadWindow(windows.begin(), x_dims[1], out_dims[1], job.height) &&
                    ReadWindow(windows.begin() + 7, x_dims[2], out_dims[2], job.width) && FillsRows(job) &&
                    PaddedSize(job.height) * PaddedSize(job.width) * job.images * job.channels < 0x1p44;
  if (!fits) return Invalid("convolution: the windows, groups and shapes do not agree");

  const int64_t inputs = job.height.taps * job.width.taps * (job.channels / groups);
  const int format_index = FindFormat(format);
  job.operand_count = static_cast<int64_t>(buffers.size()) - (format.empty() ? 1 : kWeightBuffers);
  if (job.operand_count < 0 || job.operand_count > kMaxOperands || (format_index < 0 && !format.empty())) {
    return Invalid("convolution: the format is unknown, or the number of operands is out of range");
  }
  if (rounds && (format.empty() || inputs > kMaxRoundedInputs)) {
    return Invalid("convolution: only a packed filter of up to 65536 inputs takes rounded images");
  }
  WholeLayer layer;
  if (format.empty()) {
    const auto floats = buffers.get<Matrix>(job.operand_count);
    if (!floats.has_value() || !HasShape(floats->dimensions(), {}, {inputs, job.outputs})) {
      return Invalid("convolution: the filter must be a float32 matrix with a row for each tap and channel");
    }
    job.filter.floats = floats->typed_data();
  } else {
    const Geometry sizes = MakeGeometry(format_index, inputs, job.outputs);
    ffi::Error error = ReadLayer("convolution", buffers, job.operand_count, sizes, layer);
    if (error.failure()) return error;
    job.filter.packed = &layer;
  }

  Operand operands[kMaxOperands];
  Program after;
  ProgramReader reader(code.begin(), code.size(), operands, job.operand_count);
  if (!ReadOperands(buffers, job.operand_count, out->element_count() / job.outputs, operands) ||
      !reader.Read(job.outputs, true, after) || !reader.AtEnd()) {
    return Invalid("convolution: the program is malformed, or does not fit its operands");
  }
  job.after = &after;
  // Helpers wait between the call's phases.
  return CheckMemory(RunConvolution(WrapPool(pool, true), job));
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxaccel_convolution, ConvolutionCall,
                              BindWithPool().Arg<Images>().RemainingArgs().Ret<Images>()
                                  .Attr<std::string_view>("format").Attr<bool>("rounds").Attr<int64_t>("groups")
                                  .Attr<int64_t>("channel_step")
                                  .Attr<ffi::Span<const int64_t>>("windows").Attr<ffi::Span<const int32_t>>("code"));

#pragma GCC visibility pop

}  // namespace jaxaccel
