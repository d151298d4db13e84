#include "isa.h"

#include <atomic>
#include <cstring>
#include <vector>

#if defined(JAXACCEL_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(JAXACCEL_ARM)
#include <sys/auxv.h>
#endif

namespace jaxaccel {
namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> Detect() {
  std::vector<Isa> found;
#if defined(JAXACCEL_X86)
#ifdef JAXACCEL_EMULATE_AVX512
  found.push_back({"avx512", &kAvx512});
#else
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) found.push_back({"avx512", &kAvx512});
    found.push_back({"avx512bw", &kAvx512Bw});
  }
#endif
  // F16C is older than AVX2, and older Clang cannot ask for it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", &kAvx2});
#elif defined(JAXACCEL_ARM) && defined(__APPLE__)
  int has_dot = 0;
  size_t size = sizeof has_dot;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_dot, &size, nullptr, 0);
  if (has_dot) found.push_back({"neon", &kNeon});
#elif defined(JAXACCEL_ARM)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon", &kNeon});
#endif
  found.push_back({"portable", &kPortable});
  return found;
}

const std::vector<Isa>& Supported() {
  static const auto* supported = new std::vector<Isa>(Detect());  // never freed: XLA's threads outlive exit handlers
  return *supported;
}

bool IsAmd() {
#if defined(JAXACCEL_X86)
  __builtin_cpu_init();
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

std::atomic<size_t> active{0};

}  // namespace

const bool kStreamsToL1 = IsAmd();

const Kernels& ActiveKernels() { return *Supported()[active].kernels; }

}  // namespace jaxaccel

using jaxaccel::Supported;

const char* jaxaccel_supported_isa(int index) {
  return static_cast<size_t>(index) < Supported().size() ? Supported()[index].name : nullptr;
}

const char* jaxaccel_active_isa() { return Supported()[jaxaccel::active].name; }

bool jaxaccel_select_isa(const char* name) {
  for (size_t i = 0; i < Supported().size(); ++i) {
    if (std::strcmp(name, Supported()[i].name) == 0) {
      jaxaccel::active = i;
      return true;
    }
  }
  return false;
}
