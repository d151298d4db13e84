// The XLA entry points of the public kernels.
#include "ffi.h"

namespace jaxaccel {
namespace {

// x is [*picks, *rows, features], and each entry of `picks` is the layer of the flattened stack that its rows use.
ffi::Error MatmulCall(ffi::ThreadPool pool, Floats x, Ints codes, ffi::Buffer<ffi::U16> scales, Ints exponent,
                      Ints picks, ffi::Result<Floats> out, std::string_view format, std::string_view mode_name) {
  const int format_index = FindFormat(format);
  if (format_index < 0) return Invalid("matmul: unknown format '" + std::string(format) + "'");
  const bool transposed = mode_name == "transposed";
  if (!transposed && mode_name != "int8" && mode_name != "float") {
    return Invalid("matmul: unknown mode '" + std::string(mode_name) + "'");
  }
  const MatmulMode mode =
      transposed ? MatmulMode::kTransposed : mode_name == "int8" ? MatmulMode::kInt8 : MatmulMode::kFloat;

  const Dims x_dims = x.dimensions(), out_dims = out->dimensions(), pick_dims = picks.dimensions();
  if (x_dims.size() <= pick_dims.size() || !std::equal(pick_dims.begin(), pick_dims.end(), x_dims.begin())) {
    return Invalid("matmul: the layer indices do not match the leading axes of x");
  }
  if (out_dims.size() == 0 || !HasShape(out_dims, AllButLast(x_dims), {out_dims.back()})) {
    return Invalid("matmul: the result does not have the rows of x");
  }
  if (out->element_count() == 0) return ffi::Error::Success();
  const int64_t x_width = x_dims.back(), out_width = out_dims.back();
  const Geometry geometry =
      MakeGeometry(format_index, transposed ? out_width : x_width, transposed ? x_width : out_width);
  Stack stack;
  if (ffi::Error error = ReadStack("matmul", geometry, codes, scales, exponent, stack); error.failure()) return error;

  const int64_t runs = picks.element_count(), rows = out->element_count() / out_width / runs;
  // Under vmap a finished loop or an untaken branch still runs, with any index, and its result is dropped.
  if (pick_dims.size() > 0) {
    const Pool threads = WrapPool(pool, runs * rows <= kLingeringRows);
    return CheckMemory(
        RunGroupedMatmul(threads, mode, stack, picks.typed_data(), runs, rows, x.typed_data(), out->typed_data()));
  }
  WholeLayer layer;
  if (ffi::Error error = OpenLayer("matmul", stack, *picks.typed_data(), layer); error.failure()) return error;
  return CheckMemory(RunMatmul(WrapPool(pool), mode, layer, rows, x.typed_data(), out->typed_data()));
}

ffi::Error AttentionCall(ffi::ThreadPool pool, ffi::BufferR4<ffi::F32> q, ffi::AnyBuffer k, ffi::AnyBuffer v,
                         ffi::BufferR1<ffi::S32> lengths, ffi::ResultBufferR4<ffi::F32> out, bool causal, float scale) {
  const Dims q_dims = q.dimensions(), k_dims = k.dimensions();
  if (k_dims.size() != 4 || k_dims[0] != q_dims[0] || k_dims[3] != q_dims[3] || k_dims[2] < 1 ||
      q_dims[2] % k_dims[2] != 0 || !HasShape(v.dimensions(), k_dims) || !HasShape(out->dimensions(), q_dims) ||
      lengths.dimensions()[0] != q_dims[0]) {
    return Invalid("attention: the shapes of q, k, v, lengths and the result do not agree");
  }
  const ffi::DataType type = k.element_type();
  if (v.element_type() != type || (type != ffi::F32 && type != ffi::BF16 && type != ffi::F16)) {
    return Invalid("attention: k and v must both be float32, bfloat16 or float16");
  }
  for (int64_t i = 0; i < q_dims[0]; ++i) {
    const int32_t length = lengths.typed_data()[i];
    if (length < 0 || length > k_dims[1]) {
      return Invalid("attention: a length of " + std::to_string(length) + " does not fit a cache of " +
                     std::to_string(k_dims[1]) + " positions");
    }
  }
  if (q.element_count() == 0) return ffi::Error::Success();
  const Element element =
      type == ffi::F32 ? Element::kFloat32 : type == ffi::F16 ? Element::kFloat16 : Element::kBfloat16;
  return CheckMemory(RunAttention(
      WrapPool(pool), {q_dims[0], q_dims[1], q_dims[2], k_dims[1], k_dims[2], q_dims[3], causal, scale, element,
                       q.typed_data(), k.untyped_data(), v.untyped_data(), lengths.typed_data(), out->typed_data()}));
}

ffi::Error RmsNormCall(ffi::ThreadPool pool, Floats x, ffi::BufferR1<ffi::F32> weight, ffi::Result<Floats> out,
                       float epsilon) {
  const int64_t size = weight.dimensions()[0];
  if (x.dimensions().size() == 0 || x.dimensions().back() != size || !HasShape(out->dimensions(), x.dimensions())) {
    return Invalid("rms_norm: the shapes of x, the weight and the result do not agree");
  }
  if (x.element_count() == 0) return ffi::Error::Success();
  return CheckMemory(RunRmsNorm(WrapPool(pool), x.element_count() / size, size, x.typed_data(), weight.typed_data(),
                                epsilon, out->typed_data()));
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxaccel_matmul, MatmulCall,
                              BindWithPool().Arg<Floats>().Arg<Ints>().Arg<ffi::Buffer<ffi::U16>>().Arg<Ints>()
                                  .Arg<Ints>().Ret<Floats>().Attr<std::string_view>("format")
                                  .Attr<std::string_view>("mode"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxaccel_attention, AttentionCall,
                              BindWithPool().Arg<ffi::BufferR4<ffi::F32>>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR1<ffi::S32>>().Ret<ffi::BufferR4<ffi::F32>>()
                                  .Attr<bool>("causal").Attr<float>("scale"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxaccel_rms_norm, RmsNormCall,
                              BindWithPool().Arg<Floats>().Arg<ffi::BufferR1<ffi::F32>>().Ret<Floats>()
                                  .Attr<float>("epsilon"));

#pragma GCC visibility pop

}  // namespace jaxaccel
