// Arithmetic on sizes.
#pragma once

#include <cstdint>

namespace jaxaccel {

// Static, like every helper that the per-instruction-set files use: the linker must not share one file's copy,
// which may hold instructions that this CPU lacks, with the others.
static constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }
static constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }

}  // namespace jaxaccel
