// Which instruction sets this CPU can run, and which one is in use.
#pragma once

#include "kernels.h"

namespace jaxaccel {

const Kernels& ActiveKernels();

}  // namespace jaxaccel

#define JAXACCEL_EXPORT extern "C" __attribute__((visibility("default")))

// The name of a supported instruction set, the fastest first, or null past the last.
JAXACCEL_EXPORT const char* jaxaccel_supported_isa(int index);
JAXACCEL_EXPORT const char* jaxaccel_active_isa();
// Returns false, and changes nothing, for a name that is not supported.
JAXACCEL_EXPORT bool jaxaccel_select_isa(const char* name);
