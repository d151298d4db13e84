// The XLA entry points that join several steps of a transformer layer.
#include <vector>

#include "ffi.h"

namespace jaxaccel {
namespace {

using Halves = ffi::BufferR4<ffi::F16>;

// With more rows a call is long, and XLA may want its threads for the steps in between.
constexpr int64_t kLingeringRows = 16;

// `terms` are those of the norm's weight, the bias and the residual that the flags ask for, in this order.
ffi::Error FusedMatmulCall(ffi::ThreadPool pool, Floats x, Ints codes, ffi::Buffer<ffi::U16> scales,
                           ffi::BufferR0<ffi::S32> exponent, ffi::RemainingArgs terms, ffi::Result<Floats> out,
                           std::string_view format, std::string_view gate, float epsilon, bool norm, bool bias,
                           bool residual) {
  const int known = FindFormat(format);
  if (known < 0 || kFormats[known].element != Element::kCode || (gate != "" && gate != "silu" && gate != "relu2")) {
    return Invalid("fused matmul: unknown format or gate");
  }
  const Dims x_dims = x.dimensions(), out_dims = out->dimensions();
  if (x_dims.size() == 0 || out_dims.size() == 0 || !HasShape(out_dims, AllButLast(x_dims), {out_dims.back()})) {
    return Invalid("fused matmul: the result does not have the rows of x");
  }
  if (out->element_count() == 0) return ffi::Error::Success();
  const int64_t halves = gate == "" ? 1 : 2, inputs = x_dims.back() / halves, outputs = out_dims.back();
  const Geometry sizes = MakeGeometry(known, inputs, outputs);
  bool fits = x_dims.back() % halves == 0 && inputs <= kMaxFusedInputs &&
              HoldsLayers(sizes, exponent.dimensions(), codes.dimensions(), scales.dimensions());
  size_t next = 0;
  const auto term = [&](bool wanted, size_t count) -> const float* {
    if (!wanted) return nullptr;
    const auto buffer = terms.get<Floats>(next++);
    fits = fits && buffer.has_value() && buffer->element_count() == count;
    return fits ? buffer->typed_data() : nullptr;
  };
  const Fusion fusion{halves == 1 ? Gate::kNone : gate == "silu" ? Gate::kSilu : Gate::kSquaredRelu, term(norm, inputs),
                      epsilon, term(bias, outputs), term(residual, out->element_count())};
  if (!fits) return Invalid("fused matmul: the shapes of x, the weight and the other terms do not agree");
  const Layer layer{sizes, reinterpret_cast<uint32_t*>(codes.typed_data()), scales.typed_data(),
                    std::ldexp(1.0f, *exponent.typed_data())};
  const int64_t rows = out->element_count() / outputs;
  return Outcome(RunMatmul(Borrow(pool, rows <= kLingeringRows), MatmulMode::kInt8, layer, rows, x.typed_data(),
                           out->typed_data(), fusion));
}

// qkv is [batch, queries, heads + 2 * kv_heads, size], and turn [2, batch, queries, pairs]. The caches are aliased.
ffi::Error CachedAttentionCall(ffi::ThreadPool pool, ffi::BufferR4<ffi::F32> qkv, ffi::BufferR4<ffi::F32> turn,
                               ffi::BufferR1<ffi::S32> start, Halves k, Halves v, ffi::ResultBufferR4<ffi::F32> out,
                               ffi::Result<Halves> new_k, ffi::Result<Halves> new_v) {
  const Dims dims = out->dimensions(), cache = k.dimensions(), none(dims.begin(), size_t{0});
  const int64_t batch = dims[0], queries = dims[1], heads = dims[2], size = dims[3];
  const int64_t kv_heads = cache[1], slots = cache[2], pairs = turn.dimensions()[3];
  if (kv_heads < 1 || heads < 1 || heads % kv_heads != 0 || 2 * pairs > size || start.dimensions()[0] != batch ||
      !HasShape(qkv.dimensions(), none, {batch, queries, heads + 2 * kv_heads, size}) ||
      !HasShape(turn.dimensions(), none, {2, batch, queries, pairs}) ||
      !HasShape(cache, none, {batch, kv_heads, slots, size}) || !HasShape(v.dimensions(), cache) ||
      new_k->untyped_data() != k.untyped_data() || new_v->untyped_data() != v.untyped_data()) {
    return Invalid("cached attention: the shapes do not agree, or the caches are not updated in place");
  }
  std::vector<int32_t> lengths(start.typed_data(), start.typed_data() + batch);
  for (int32_t& length : lengths) {
    if (length < 0 || length + queries > Min(slots, INT32_MAX)) {
      return Invalid("cached attention: " + std::to_string(queries) + " positions after " + std::to_string(length) +
                     " do not fit a cache of " + std::to_string(slots));
    }
    length += static_cast<int32_t>(queries);
  }
  if (out->element_count() == 0) return ffi::Error::Success();
  // A task reads its queries before it writes their results, so the two share a buffer.
  float* q = out->typed_data();
  const Append append{qkv.typed_data(), turn.typed_data(), turn.typed_data() + batch * queries * pairs, pairs, q,
                      static_cast<uint16_t*>(k.untyped_data()), static_cast<uint16_t*>(v.untyped_data())};
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  const Attention job{batch, queries, heads, slots, kv_heads, size, true, scale, Element::kFloat16,
                      q, append.k, append.v, lengths.data(), q, true};
  return Outcome(RunAttention(Borrow(pool, batch * queries <= kLingeringRows), job, &append));
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxaccel_fused_matmul, FusedMatmulCall,
                              Pooled().Arg<Floats>().Arg<Ints>().Arg<ffi::Buffer<ffi::U16>>()
                                  .Arg<ffi::BufferR0<ffi::S32>>().RemainingArgs().Ret<Floats>()
                                  .Attr<std::string_view>("format").Attr<std::string_view>("gate")
                                  .Attr<float>("epsilon").Attr<bool>("norm").Attr<bool>("bias").Attr<bool>("residual"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxaccel_cached_attention, CachedAttentionCall,
                              Pooled().Arg<ffi::BufferR4<ffi::F32>>().Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>().Arg<Halves>().Arg<Halves>()
                                  .Ret<ffi::BufferR4<ffi::F32>>().Ret<Halves>().Ret<Halves>());

#pragma GCC visibility pop

}  // namespace jaxaccel
