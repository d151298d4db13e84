#include "stack.h"

#include <cmath>
#include <cstring>

namespace jaxaccel {
namespace {

// The columns past the stored ones are left as they are, since no result depends on them.
template <class T>
const T* Widened(const T* from, int64_t rows, int64_t columns, void* memory) {
  T* to = static_cast<T*>(memory);
  for (int64_t row = 0; row < rows; ++row) std::memcpy(to + row * kPanel, from + row * columns, columns * sizeof(T));
  return to;
}

}  // namespace

bool Stack::Open(int64_t number, WholeLayer& layer) const {
  const int64_t columns = number * sizes.panels * stored_columns;
  static_cast<Layer&>(layer) = {sizes, codes + columns * sizes.code_rows, scales + columns * sizes.scale_rows,
                                std::ldexp(1.0f, exponents[number])};
  if (stored_columns == kPanel) return true;
  const int64_t code_bytes = sizes.code_rows * kPanel * 4;
  layer.widened = Allocate(code_bytes + sizes.scale_rows * kPanel * 2);
  if (!layer.widened) return false;
  layer.codes = Widened(layer.codes, sizes.code_rows, stored_columns, layer.widened.get());
  void* scale_memory = static_cast<char*>(layer.widened.get()) + code_bytes;
  layer.scales = Widened(layer.scales, sizes.scale_rows, stored_columns, scale_memory);
  return true;
}

}  // namespace jaxaccel
