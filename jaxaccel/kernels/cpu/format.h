// The packed formats, as `formats/description.py` describes them, and a view of one packed layer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "sizes.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the kernels read the bytes of a word in this order");

namespace jaxaccel {

constexpr int kPanel = 128;         // columns stored together
constexpr int kGroup = 32;          // inputs that share a scale
constexpr int kGroupsPerSuper = 8;  // groups that share the multipliers of a K type

enum class Scales { kColumn, kGroup, kSuper, kPair, kHalves, kBlock };
enum class Element { kFloat32, kBfloat16, kFloat16, kCode };

struct Format {
  const char* name;
  int bits;
  int offset;
  Scales scales;
  Element element;
};

// Defines `kFormats`. The build writes it with `format_table.py`.
#include "format_table.inc"
constexpr int kFormatCount = sizeof(kFormats) / sizeof(Format);

// Whether a column is bytes under one scale, so that its products with 8-bit activations can be summed as integers.
static constexpr bool HasColumnCodes(const Format& format) {
  return format.bits == 8 && format.scales == Scales::kColumn;
}

// The sizes of one layer.
struct Geometry {
  int format;  // an index into kFormats
  int64_t inputs, outputs;
  int64_t groups;  // padding included
  int64_t panels, code_rows, scale_rows;
};

struct Layer : Geometry {
  const uint32_t* codes;   // [panels, code_rows, kPanel]
  const uint16_t* scales;  // [panels, scale_rows, kPanel]
  float gain;              // two to the layer's exponent
};

// The rows of scales that come before this group's own.
static constexpr int64_t ScaleRows(Scales scales, int64_t group) {
  switch (scales) {
    case Scales::kPair: return 2 * group;
    case Scales::kHalves: return group + group / kGroupsPerSuper;
    case Scales::kBlock: return group / kGroupsPerSuper;
    default: return group;
  }
}

static constexpr Geometry MakeGeometry(int format, int64_t inputs, int64_t outputs) {
  const Format& f = kFormats[format];
  const bool super_blocks = f.scales == Scales::kSuper || f.scales == Scales::kHalves || f.scales == Scales::kBlock;
  const int64_t groups = RoundUp(CeilDiv(inputs, kGroup), super_blocks ? kGroupsPerSuper : 1);
  const int64_t scale_rows = f.scales == Scales::kColumn ? 2 : ScaleRows(f.scales, groups);
  return {format, inputs, outputs, groups, CeilDiv(outputs, kPanel), groups * f.bits, scale_rows};
}

}  // namespace jaxaccel
