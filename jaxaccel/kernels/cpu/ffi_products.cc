// The XLA entry point of packed products with programs before and after them.
#include "ffi.h"

namespace jaxaccel {
namespace {

// `buffers` are the operands and then each weight's. `results` are one for each weight, and then any kept input.
ffi::Error ProductsCall(ffi::ThreadPool pool, ffi::RemainingArgs buffers, ffi::RemainingRets results,
                        std::string_view format, int64_t inputs, bool keep_input, bool rotated,
                        ffi::Span<const int32_t> code) {
  const int format_index = FindFormat(format);
  if (format_index < 0 || kFormats[format_index].element != Element::kCode) {
    return Invalid("products: '" + std::string(format) + "' is no format of integer codes");
  }
  const int64_t weights = static_cast<int64_t>(results.size()) - keep_input;
  const int64_t operand_count = static_cast<int64_t>(buffers.size()) - weights * kWeightBuffers;
  if (weights < !keep_input || weights > kMaxWeights || operand_count < 0 || operand_count > kMaxOperands ||
      inputs < 0 || inputs > kMaxInputs) {
    return Invalid("products: the number of weights, operands or inputs is out of range");
  }

  int64_t rows = 0, widths[kMaxWeights + 1];
  float* outs[kMaxWeights + 1];
  bool is_empty = true;
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<Matrix>(i);
    if (!result.has_value() || (i > 0 && (*result)->dimensions()[0] != rows)) {
      return Invalid("products: the results must be float32 matrices with the same rows");
    }
    rows = (*result)->dimensions()[0];
    widths[i] = (*result)->dimensions()[1];
    outs[i] = (*result)->typed_data();
    is_empty = is_empty && (rows == 0 || widths[i] == 0);
  }
  if (keep_input && widths[weights] != inputs) return Invalid("products: the kept input has another width");
  if (is_empty) return ffi::Error::Success();

  Operand operands[kMaxOperands];
  if (!ReadOperands(buffers, operand_count, rows, operands)) {
    return Invalid("products: an operand must be a float32 matrix with one row, or with those of the results");
  }

  Program programs[kMaxWeights + 1];
  ProgramReader reader(code.begin(), code.size(), operands, operand_count);
  bool fits = reader.Read(inputs, false, programs[0]);
  for (int64_t i = 0; i < weights; ++i) fits = fits && reader.Read(widths[i], true, programs[i + 1]);
  if (!fits || !reader.AtEnd()) return Invalid("products: the programs are malformed, or do not fit their operands");

  const Pool threads = WrapPool(pool, rows <= kLingeringRows);
  if (weights == 0) return CheckMemory(RunProgram(threads, programs[0], rows, inputs, outs[0]));

  Matmul jobs[kMaxWeights];
  WholeLayer layers[kMaxWeights];
  for (int64_t i = 0; i < weights; ++i) {
    const Geometry sizes = MakeGeometry(format_index, inputs, widths[i]);
    ffi::Error error = ReadLayer("products", buffers, operand_count + i * kWeightBuffers, sizes, layers[i]);
    if (error.failure()) return error;
    jobs[i] = {layers[i], rows, nullptr, outs[i], nullptr};
  }
  jobs->kept_input = keep_input ? outs[weights] : nullptr;
  jobs->rotated = rotated;
  return CheckMemory(RunProducts(threads, jobs, weights, programs));
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxaccel_products, ProductsCall,
                              BindWithPool().RemainingArgs().RemainingRets().Attr<std::string_view>("format")
                                  .Attr<int64_t>("inputs").Attr<bool>("keep_input").Attr<bool>("rotated")
                                  .Attr<ffi::Span<const int32_t>>("code"));

#pragma GCC visibility pop

}  // namespace jaxaccel
