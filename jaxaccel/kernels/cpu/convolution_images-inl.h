// Preparing a convolution's images: finding their range, rounding them to 8 bits, and padding them.

// Returns the lowest and the highest of some values and zero.
Extremes FindExtremes(const float* x, int64_t count) {
  constexpr int kVectors = 4;
  Floats lowest[kVectors] = {}, highest[kVectors] = {};
  Ints largest{};  // As integers, magnitudes keep their order and NaN is the largest.
  const auto include = [&](int i, Floats value) JA_INLINE_LAMBDA {
    lowest[i] = lowest[i] < value ? lowest[i] : value;
    highest[i] = Larger(highest[i], value);
    largest = Larger(largest, (Ints)value & 0x7FFFFFFF);
  };
  int64_t at = 0;
  for (; at + kVectors * kLanes <= count; at += kVectors * kLanes) {
    JA_UNROLL for (int i = 0; i < kVectors; ++i) include(i, Load<Floats>(x + at + i * kLanes));
  }
  for (; at < count; at += kLanes) include(0, LoadSome(x + at, 0, static_cast<int>(count - at)));
  if (MaxLane<int32_t>(largest) >= 0x7F800000) return {__builtin_nanf(""), __builtin_nanf("")};
  JA_UNROLL for (int i = 1; i < kVectors; ++i) {
    include(0, lowest[i]);
    include(0, highest[i]);
  }
  return {-MaxLane<float>(-lowest[0]), MaxLane<float>(highest[0])};
}

template <class Activation>
JA_INLINE void RoundValues(const float* __restrict from, Activation* __restrict to, int64_t count, float inverse,
                           int32_t zero) {
  for (int64_t i = 0; i < count; ++i) {
    const float shifted = from[i] * inverse + kRounder;
    to[i] = static_cast<Activation>(Load<int32_t>(&shifted) + zero);  // The low bits of `kRounder` are zeros.
  }
}

// Writes some rows of the padded images, counted through all of them. Returns how many pairs were spilled.
template <class Arithmetic>
int64_t PadRows(const ConvolutionPlan& plan, Range rows) {
  using Activation = typename Arithmetic::Activation;
  int64_t spilled = 0;
  const int64_t channels = plan.channels, size = plan.columns * channels;
  const int64_t first = Max(plan.first_column, 0), end = Min(plan.first_column + plan.columns, plan.width.inputs);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t image = row / plan.rows, y = plan.first_row + row % plan.rows;
    const bool is_inside = y >= 0 && y < plan.height.inputs && first < end;
    const int64_t before = is_inside ? (first - plan.first_column) * channels : 0;
    int64_t count = is_inside ? (end - first) * channels : 0;
    const float* from =
        plan.x + (is_inside ? ((image * plan.height.inputs + y) * plan.width.inputs + first) * channels : 0);
    Activation* to = static_cast<Activation*>(plan.padded) + row * size;
    Activation zero = 0;
    if constexpr (std::is_same_v<Activation, float>) {
      __builtin_memcpy(to + before, from, count * sizeof(float));
    } else {
      const ImageScale scale = plan.scales[image];
      const int32_t stored_zero = scale.zero - Arithmetic::Shift(scale.zero);
      zero = static_cast<Activation>(stored_zero);
      // An image that is not finite has no inverse, and nothing of it may reach the integers.
      if (scale.inverse == 0) count = 0;
      RoundValues(from, to + before, count, scale.inverse, stored_zero);
    }
    for (int64_t i = 0; i < before; ++i) to[i] = zero;
    for (int64_t i = before + count; i < size; ++i) to[i] = zero;
    if constexpr (Arithmetic::kSaturates) {
      spilled +=
          Arithmetic::Spill(to, plan.columns, channels, plan.excess + row * size, plan.has_excess + row * plan.columns);
    }
  }
  return spilled;
}
