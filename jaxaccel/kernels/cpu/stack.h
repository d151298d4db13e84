// A stack of packed layers as it is stored, and one of them as the kernels read it.
#pragma once

#include "format.h"
#include "parallel.h"

namespace jaxaccel {

// The kernels take whole panels. A layer that is stored narrower has its rows spread out in memory of its own.
struct WholeLayer : Layer {
  Memory widened;
};

struct Stack {
  Geometry sizes;
  int64_t layers;
  int64_t stored_columns;  // of each panel
  const uint32_t* codes;
  const uint16_t* scales;
  const int32_t* exponents;

  // Returns false if memory ran out.
  [[nodiscard]] bool Open(int64_t number, WholeLayer& layer) const;
};

}  // namespace jaxaccel
