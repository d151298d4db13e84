// The XLA entry point of packed products with programs before and after them.
#include "ffi.h"

namespace jaxaccel {
namespace {

using Matrix = ffi::BufferR2<ffi::F32>;
constexpr size_t kWeightBuffers = 4;  // codes, scales, exponent and the layer's index

ffi::Error ReadLayer(const ffi::RemainingArgs& buffers, size_t first, const Geometry& sizes, Layer& layer) {
  const auto codes = buffers.get<Ints>(first);
  const auto scales = buffers.get<ffi::Buffer<ffi::U16>>(first + 1);
  const auto exponent = buffers.get<Ints>(first + 2);
  const auto index = buffers.get<ffi::BufferR0<ffi::S32>>(first + 3);
  if (!codes.has_value() || !scales.has_value() || !exponent.has_value() || !index.has_value()) {
    return Invalid("products: a weight must be int32 codes, uint16 scales, int32 exponents and one int32 layer index");
  }
  if (!HoldsLayers(sizes, exponent->dimensions(), codes->dimensions(), scales->dimensions())) {
    return Invalid("products: the codes and scales are not those of " + std::string(kFormats[sizes.format].name) + "[" +
                   std::to_string(sizes.inputs) + ", " + std::to_string(sizes.outputs) + "]");
  }
  const int64_t pick = *index->typed_data();
  if (pick < 0 || pick >= static_cast<int64_t>(exponent->element_count())) {
    return Invalid("products: the layer index is outside the stack");
  }
  const int64_t columns = pick * sizes.panels * kPanel;
  layer = {sizes, reinterpret_cast<uint32_t*>(codes->typed_data()) + columns * sizes.code_rows,
           scales->typed_data() + columns * sizes.scale_rows, std::ldexp(1.0f, exponent->typed_data()[pick])};
  return ffi::Error::Success();
}

// `buffers` are the operands and then each weight's. `results` are one for each weight, and then any kept input.
ffi::Error ProductsCall(ffi::ThreadPool pool, ffi::RemainingArgs buffers, ffi::RemainingRets results,
                        std::string_view format, int64_t inputs, bool keep_input, bool rotated,
                        ffi::Span<const int32_t> code) {
  const int known = FindFormat(format);
  if (known < 0 || kFormats[known].element != Element::kCode) {
    return Invalid("products: '" + std::string(format) + "' is no format of integer codes");
  }
  const int64_t weights = static_cast<int64_t>(results.size()) - keep_input;
  const int64_t operand_count = static_cast<int64_t>(buffers.size()) - weights * static_cast<int64_t>(kWeightBuffers);
  if (weights < !keep_input || weights > kMostWeights || operand_count < 0 || operand_count > kMostOperands ||
      inputs < 0 || inputs > kMostInputs) {
    return Invalid("products: the number of weights, operands or inputs is out of range");
  }

  int64_t rows = 0, widths[kMostWeights + 1];
  float* outs[kMostWeights + 1];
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

  Operand operands[kMostOperands];
  for (int64_t i = 0; i < operand_count; ++i) {
    const auto operand = buffers.get<Matrix>(i);
    if (!operand.has_value() || (operand->dimensions()[0] != rows && operand->dimensions()[0] != 1)) {
      return Invalid("products: an operand must be a float32 matrix with one row, or with those of the results");
    }
    const Dims dims = operand->dimensions();
    operands[i] = {operand->typed_data(), dims[1], dims[0] == 1 ? 0 : dims[1]};
  }

  Program programs[kMostWeights + 1];
  ProgramReader reader(code.begin(), code.size(), operands, operand_count);
  bool fits = reader.Read(inputs, false, programs[0]);
  for (int64_t i = 0; i < weights; ++i) fits = fits && reader.Read(widths[i], true, programs[i + 1]);
  if (!fits || !reader.AtEnd()) return Invalid("products: the programs are malformed, or do not fit their operands");

  const Pool threads = Borrow(pool, rows <= kLingeringRows);
  if (weights == 0) return Outcome(RunProgram(threads, programs[0], rows, inputs, outs[0]));

  Matmul jobs[kMostWeights];
  for (int64_t i = 0; i < weights; ++i) {
    jobs[i] = {{}, rows, nullptr, outs[i], nullptr};
    const Geometry sizes = MakeGeometry(known, inputs, widths[i]);
    ffi::Error error = ReadLayer(buffers, operand_count + i * kWeightBuffers, sizes, jobs[i].layer);
    if (error.failure()) return error;
  }
  jobs->kept_input = keep_input ? outs[weights] : nullptr;
  jobs->rotated = rotated;
  return Outcome(RunProducts(threads, jobs, weights, programs));
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxaccel_products, ProductsCall,
                              Pooled().RemainingArgs().RemainingRets().Attr<std::string_view>("format")
                                  .Attr<int64_t>("inputs").Attr<bool>("keep_input").Attr<bool>("rotated")
                                  .Attr<ffi::Span<const int32_t>>("code"));

#pragma GCC visibility pop

}  // namespace jaxaccel
