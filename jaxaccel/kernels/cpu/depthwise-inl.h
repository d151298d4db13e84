// A convolution in which each channel has a filter of its own. It reads the image where it lies, in floats.

// The taps of a window that lie inside the image.
JA_INLINE Range TapsInside(const Window& window, int64_t start) {
  if (window.dilation == 1) return {Max(-start, 0), Min(window.inputs - start, window.taps)};
  return {CeilDiv(Max(-start, 0), window.dilation),
          Min(CeilDiv(Max(window.inputs - start, 0), window.dilation), window.taps)};
}

class Depthwise {
 public:
  // Writes `sums[pixels, columns]`.
  static void Convolve(const ConvolutionPlan& plan, Range pixels, Range columns, float* sums, void*) {
    const Window &down = plan.height, &across = plan.width;
    const int64_t width = columns.end - columns.begin;
    for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
      const int64_t row = pixel / across.outputs, top = row % down.outputs * down.stride - down.padding;
      const int64_t end = Min(pixels.end, (row + 1) * across.outputs) - row * across.outputs;
      for (int64_t x = pixel % across.outputs, count; x < end; x += count, pixel += count, sums += count * width) {
        const int64_t left = x * across.stride - across.padding;
        const Range taps = TapsInside(across, left), last = TapsInside(across, left + (kPixels - 1) * across.stride);
        // Neighbours that have the same taps share each load of the weights.
        count = x + kPixels <= end && taps.begin == last.begin && taps.end == last.end ? kPixels : 1;
        const int64_t corner = ((row / down.outputs * down.inputs + top) * across.inputs + left) * plan.channels;
        const Depthwise windows{plan, TapsInside(down, top), taps, corner, width};
        count == 1 ? windows.AllChannels<1>(columns, sums) : windows.AllChannels<kPixels>(columns, sums);
      }
    }
  }

  const ConvolutionPlan& plan;
  Range rows, taps;
  int64_t corner;  // of the first window, which may lie outside the image
  int64_t sum_step;

 private:
  static constexpr int kPixels = 4;

  template <int kCount>
  void AllChannels(Range columns, float* sums) const {
    constexpr int kVectors = kCount == 1 ? 4 : 2;
    int64_t column = columns.begin;
    for (; column + kVectors * kLanes <= columns.end; column += kVectors * kLanes) {
      SomeChannels<kCount, kVectors, true>(column, kLanes, sums + column - columns.begin);
    }
    for (; column + kLanes <= columns.end; column += kLanes) {
      SomeChannels<kCount, 1, true>(column, kLanes, sums + column - columns.begin);
    }
    if (column == columns.end) return;
    if (columns.end - columns.begin >= kLanes) {
      SomeChannels<kCount, 1, true>(columns.end - kLanes, kLanes, sums + sum_step - kLanes);
    } else {
      SomeChannels<kCount, 1, false>(column, static_cast<int>(columns.end - column), sums);
    }
  }

  template <int kCount, int kVectors, bool kWhole>
  JA_INLINE void SomeChannels(int64_t column, int lanes, float* sums) const {
    const Window &down = plan.height, &across = plan.width;
    const auto load = [=](const float* from) JA_INLINE_LAMBDA {
      return kWhole ? Load<Floats>(from) : LoadSome(from, 0, lanes);
    };
    const auto weight_row = [](const Window& window, int64_t tap) JA_INLINE_LAMBDA {
      return (window.reversed ? window.taps - 1 - tap : tap) * window.tap_step;
    };
    const int64_t pixel_step = across.stride * plan.channels, x_step = across.dilation * plan.channels;
    const int64_t w_step = (across.reversed ? -across.tap_step : across.tap_step) * plan.float_step;
    Floats totals[kCount][kVectors] = {};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      int64_t x = corner + row * down.dilation * across.inputs * plan.channels + taps.begin * x_step + column;
      int64_t w = (weight_row(down, row) + weight_row(across, taps.begin)) * plan.float_step + column;
      for (int64_t tap = taps.begin; tap < taps.end; ++tap, x += x_step, w += w_step) {
        JA_UNROLL for (int n = 0; n < kVectors; ++n) {
          const Floats weight = load(static_cast<const float*>(plan.weights) + w + n * kLanes);
          JA_UNROLL for (int m = 0; m < kCount; ++m) {
            totals[m][n] += weight * load(plan.x + x + m * pixel_step + n * kLanes);
          }
        }
      }
    }
    JA_UNROLL for (int m = 0; m < kCount; ++m) {
      JA_UNROLL for (int n = 0; n < kVectors; ++n) StoreSome(sums + m * sum_step + n * kLanes, totals[m][n], lanes);
    }
  }
};
