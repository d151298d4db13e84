// The `PlainSteps` after a convolution: a gain, a shift, a residual and a clamp.

// `sums` are `[rows, width]` without gaps. The rows of `out` and of any residual lie `step` apart.
void RunPlainSteps(const PlainSteps& steps, int64_t rows, int64_t width, const float* sums, float* out, int64_t step) {
  const Floats lowest = Splat(steps.lowest), highest = Splat(steps.highest);
  const float *gains = steps.gains, *shifts = steps.shifts;
  const auto all_rows = [&](auto has_residual) JA_INLINE_LAMBDA {
    for (int64_t row = 0; row < rows; ++row, sums += width, out += step) {
      const float* residual = has_residual.value ? steps.residual + row * step : nullptr;
      const auto finish = [&](int64_t column, int count) JA_INLINE_LAMBDA {
        Floats y = Load<Floats>(sums + column) * Load<Floats>(gains + column) + Load<Floats>(shifts + column);
        if (has_residual.value) y += LoadSome(residual + column, 0, count);
        y = lowest > y ? lowest : y;  // In this order, NaN stays.
        StoreSome(out + column, highest < y ? highest : y, count);
      };
      int64_t column = 0;
      for (; column + 16 <= width; column += 16) {
        // A panel's rows lie too far apart for the hardware to fetch the next.
        PrefetchLine(reinterpret_cast<uintptr_t>(out + column) + 4 * 4 * step, true);
        if (has_residual.value) PrefetchLine(reinterpret_cast<uintptr_t>(residual + column) + 4 * 4 * step, true);
        JA_UNROLL for (int i = 0; i < 16; i += kLanes) finish(column + i, kLanes);
      }
      for (; column < width; column += kLanes) finish(column, static_cast<int>(Min(kLanes, width - column)));
    }
  };
  steps.residual ? all_rows(Count<1>{}) : all_rows(Count<0>{});
}
