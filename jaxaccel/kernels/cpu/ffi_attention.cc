// The XLA entry point of attention in any layout.
#include <optional>

#include "ffi.h"

namespace jaxaccel {
namespace {

using Scalar = ffi::BufferR0<ffi::F32>;

// Up to these a call is a step of decoding, which other short calls follow at once.
constexpr int64_t kLingeringQueries = 16, kLingeringHeads = 512;

std::optional<Element> FloatElement(ffi::DataType type) {
  if (type == ffi::F32) return Element::kFloat32;
  if (type == ffi::F16) return Element::kFloat16;
  if (type == ffi::BF16) return Element::kBfloat16;
  return std::nullopt;
}

std::vector<int64_t> Shape(Dims dims) { return {dims.begin(), dims.end()}; }

bool CanHold(const ffi::AnyBuffer& buffer, Dims shape) {
  int64_t count = 1;
  for (int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count)) return false;
  }
  return count == static_cast<int64_t>(buffer.element_count());
}

// The bias, the mask and the cap are always passed, and are read only if their flags are set.
ffi::Error StridedAttentionCall(ffi::ThreadPool pool, Floats q, ffi::AnyBuffer k, ffi::AnyBuffer v, Floats bias,
                                ffi::Buffer<ffi::PRED> mask, Ints picks, Scalar scale, Scalar cap, Scalar fill,
                                ffi::Result<Floats> out, std::string_view axes, Dims k_shape, Dims v_shape, bool biased,
                                bool masked, bool capped, bool bias_after_mask, bool rounded) {
  const auto k_element = FloatElement(k.element_type()), v_element = FloatElement(v.element_type());
  if (!k_element || !v_element) return Invalid("strided attention: k and v must be float32, bfloat16 or float16");
  if (!CanHold(k, k_shape) || !CanHold(v, v_shape)) return Invalid("strided attention: k or v has another size");
  StridedAttention job;
  const std::string fault =
      job.SetAxes(axes, {Shape(q.dimensions()), Shape(k_shape), Shape(v_shape), Shape(bias.dimensions()),
                         Shape(mask.dimensions()), Shape(out->dimensions())},
                  {picks.typed_data(), picks.typed_data() + picks.element_count()});
  if (!fault.empty()) return Invalid("strided attention: " + fault);
  if (out->element_count() == 0) return ffi::Error::Success();

  job.q = q.typed_data();
  job.k = k.untyped_data();
  job.v = v.untyped_data();
  job.k_element = *k_element;
  job.v_element = *v_element;
  job.bias = biased ? bias.typed_data() : nullptr;
  job.mask = masked ? static_cast<const uint8_t*>(mask.untyped_data()) : nullptr;
  job.out = out->typed_data();
  job.scale = *scale.typed_data();
  job.capped = capped;
  job.cap = *cap.typed_data();
  job.fill = *fill.typed_data();
  job.bias_after_mask = bias_after_mask;
  job.rounded = rounded;
  const bool linger = job.queries.size <= kLingeringQueries && job.groups.size * job.sharing.size <= kLingeringHeads;
  return CheckMemory(RunStridedAttention(WrapPool(pool, linger), job));
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxaccel_strided_attention, StridedAttentionCall,
                              BindWithPool().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Floats>()
                                  .Arg<ffi::Buffer<ffi::PRED>>().Arg<Ints>().Arg<Scalar>().Arg<Scalar>().Arg<Scalar>()
                                  .Ret<Floats>().Attr<std::string_view>("axes").Attr<Dims>("k_shape")
                                  .Attr<Dims>("v_shape").Attr<bool>("biased")
                                  .Attr<bool>("masked").Attr<bool>("capped").Attr<bool>("bias_after_mask")
                                  .Attr<bool>("rounded"));

#pragma GCC visibility pop

}  // namespace jaxaccel
