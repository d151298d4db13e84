// The XLA entry point that joins the rotation and the cache write to attention.
#include <vector>

#include "ffi.h"

namespace jaxaccel {
namespace {

using Halves = ffi::BufferR4<ffi::F16>;

// qkv is [batch, queries, heads + 2 * kv_heads, size], and rotary [2, batch, queries, pairs]. The caches are aliased.
// With a window above 0, they are rings.
ffi::Error CachedAttentionCall(ffi::ThreadPool pool, ffi::BufferR4<ffi::F32> qkv, ffi::BufferR4<ffi::F32> rotary,
                               ffi::BufferR1<ffi::S32> start, Halves k, Halves v, ffi::ResultBufferR4<ffi::F32> out,
                               ffi::Result<Halves> new_k, ffi::Result<Halves> new_v, int64_t window) {
  const Dims dims = out->dimensions(), cache = k.dimensions(), none(dims.begin(), size_t{0});
  const int64_t batch = dims[0], queries = dims[1], heads = dims[2], size = dims[3];
  const int64_t kv_heads = cache[1], slots = cache[2], pairs = rotary.dimensions()[3];
  if (kv_heads < 1 || heads < 1 || heads % kv_heads != 0 || 2 * pairs > size || start.dimensions()[0] != batch ||
      window < 0 ||
      !HasShape(qkv.dimensions(), none, {batch, queries, heads + 2 * kv_heads, size}) ||
      !HasShape(rotary.dimensions(), none, {2, batch, queries, pairs}) ||
      !HasShape(cache, none, {batch, kv_heads, slots, size}) || !HasShape(v.dimensions(), cache) ||
      new_k->untyped_data() != k.untyped_data() || new_v->untyped_data() != v.untyped_data()) {
    return Invalid("cached attention: the shapes do not agree, or the caches are not updated in place");
  }
  const bool wraps = window > 0 && slots % StridedAttention::kKeyBlock == 0 && window - 1 <= slots - queries;
  std::vector<int32_t> lengths(start.typed_data(), start.typed_data() + batch);
  for (int32_t& length : lengths) {
    if (length < 0 || length + queries > (wraps ? INT32_MAX : Min(slots, INT32_MAX))) {
      return Invalid("cached attention: " + std::to_string(queries) + " positions after " + std::to_string(length) +
                     " do not fit a cache of " + std::to_string(slots));
    }
    length += static_cast<int32_t>(queries);
  }
  if (out->element_count() == 0) return ffi::Error::Success();
  // A task reads its queries before it writes their results, so the two share a buffer.
  float* q = out->typed_data();
  const Append append{qkv.typed_data(), rotary.typed_data(), rotary.typed_data() + batch * queries * pairs, pairs, q,
                      static_cast<uint16_t*>(k.untyped_data()), static_cast<uint16_t*>(v.untyped_data())};
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  const Attention job{batch, queries, heads, slots, kv_heads, size, true, scale, Element::kFloat16,
                      q, append.k, append.v, lengths.data(), q, true, window};
  return CheckMemory(RunAttention(WrapPool(pool, batch * queries <= kLingeringRows), job, &append));
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxaccel_cached_attention, CachedAttentionCall,
                              BindWithPool().Arg<ffi::BufferR4<ffi::F32>>().Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>().Arg<Halves>().Arg<Halves>()
                                  .Ret<ffi::BufferR4<ffi::F32>>().Ret<Halves>().Ret<Halves>().Attr<int64_t>("window"));

#pragma GCC visibility pop

}  // namespace jaxaccel
