// What the XLA entry points share. They check every buffer, since a program can call them without our Python.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <string>

#include "ops.h"
#include "xla/ffi/api/ffi.h"

namespace jaxaccel {

namespace ffi = xla::ffi;
using Dims = ffi::Span<const int64_t>;
using Floats = ffi::Buffer<ffi::F32>;
using Matrix = ffi::BufferR2<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;

inline ffi::Error Invalid(const std::string& message) { return ffi::Error::InvalidArgument("jaxaccel " + message); }

inline ffi::Error CheckMemory(bool had_memory) {
  return had_memory ? ffi::Error::Success() : ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxaccel: out of memory");
}

// With more rows a call is long, and XLA may want its threads for the steps in between.
constexpr int64_t kLingeringRows = 16;

inline Pool WrapPool(ffi::ThreadPool& pool, bool linger = false) {
  return {pool.num_threads(), [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); }, linger};
}

// Whether `dims` is `lead` followed by `tail`.
inline bool HasShape(Dims dims, Dims lead, std::initializer_list<int64_t> tail = {}) {
  return dims.size() == lead.size() + tail.size() && std::equal(lead.begin(), lead.end(), dims.begin()) &&
         std::equal(tail.begin(), tail.end(), dims.begin() + lead.size());
}

inline Dims AllButLast(Dims dims) { return Dims(dims.begin(), dims.size() - 1); }

inline auto BindWithPool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

// An index into kFormats, or -1.
inline int FindFormat(std::string_view name) {
  const auto known = std::find_if(std::begin(kFormats), std::end(kFormats), [&](auto& f) { return f.name == name; });
  return known == std::end(kFormats) ? -1 : static_cast<int>(known - kFormats);
}

// Fails unless the buffers hold layers of these sizes.
inline ffi::Error ReadStack(const std::string& caller, const Geometry& sizes, Ints codes, ffi::Buffer<ffi::U16> scales,
                            Ints exponents, Stack& stack) {
  const Dims lead = exponents.dimensions();
  const int64_t columns = codes.dimensions().size() ? codes.dimensions().back() : 0;
  const bool is_narrow = sizes.panels == 1 && columns >= sizes.outputs && columns < kPanel;
  if (!(columns == kPanel || is_narrow) ||
      !HasShape(codes.dimensions(), lead, {sizes.panels, sizes.code_rows, columns}) ||
      !HasShape(scales.dimensions(), lead, {sizes.panels, sizes.scale_rows, columns})) {
    return Invalid(caller + ": the codes and scales are not those of " + kFormats[sizes.format].name + "[" +
                   std::to_string(sizes.inputs) + ", " + std::to_string(sizes.outputs) + "]");
  }
  stack = {sizes, static_cast<int64_t>(exponents.element_count()), columns,
           reinterpret_cast<const uint32_t*>(codes.typed_data()), scales.typed_data(), exponents.typed_data()};
  return ffi::Error::Success();
}

inline ffi::Error OpenLayer(const std::string& caller, const Stack& stack, int64_t number, WholeLayer& layer) {
  if (number < 0 || number >= stack.layers) return Invalid(caller + ": the layer index is outside the stack");
  return CheckMemory(stack.Open(number, layer));
}

constexpr int64_t kWeightBuffers = 4;  // codes, scales, exponent and the layer's index

inline ffi::Error ReadLayer(const std::string& caller, const ffi::RemainingArgs& buffers, size_t first,
                            const Geometry& sizes, WholeLayer& layer) {
  const auto codes = buffers.get<Ints>(first);
  const auto scales = buffers.get<ffi::Buffer<ffi::U16>>(first + 1);
  const auto exponents = buffers.get<Ints>(first + 2);
  const auto index = buffers.get<ffi::BufferR0<ffi::S32>>(first + 3);
  if (!codes.has_value() || !scales.has_value() || !exponents.has_value() || !index.has_value()) {
    return Invalid(caller + ": a weight must be int32 codes, uint16 scales, int32 exponents and one int32 layer index");
  }
  Stack stack;
  ffi::Error error = ReadStack(caller, sizes, *codes, *scales, *exponents, stack);
  return error.failure() ? error : OpenLayer(caller, stack, *index->typed_data(), layer);
}

// Reads the first buffers as a program's operands. Returns false unless each is a float32 matrix of 1 or `rows` rows.
inline bool ReadOperands(const ffi::RemainingArgs& buffers, int64_t count, int64_t rows, Operand* operands) {
  for (int64_t i = 0; i < count; ++i) {
    const auto operand = buffers.get<Matrix>(i);
    if (!operand.has_value() || (operand->dimensions()[0] != rows && operand->dimensions()[0] != 1)) return false;
    const Dims dims = operand->dimensions();
    operands[i] = {operand->typed_data(), dims[1], dims[0] == 1 ? 0 : dims[1]};
  }
  return true;
}

}  // namespace jaxaccel
