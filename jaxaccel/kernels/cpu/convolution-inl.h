// A convolution as a product without a copy of the patches. A strip of the filter becomes a list of entries, each with
// a few inputs' weights and with where those inputs lie in a window. Taps, dilations and groups are all in that list.

struct FloatArithmetic {
  using Activation = float;
  using Sum = Floats;
  static constexpr int kInputs = 1;  // of one entry
  static JA_INLINE Sum Add(Sum sum, Ints x, Ints w) { return sum + (Floats)x * (Floats)w; }
};

struct IntegerArithmetic {
  using Sum = Ints;
#ifdef JA_QUAD_PRODUCTS
  using Activation = uint8_t;
  static JA_INLINE Sum Add(Sum sum, Ints x, Ints w) { return AddQuadProducts(sum, x, w); }
  static JA_INLINE int32_t Shift(int32_t) { return kQuadShift; }
#else
  // Without an instruction for four bytes that cannot saturate, both sides have 16 bits.
  using Activation = int16_t;
  static JA_INLINE Sum Add(Sum sum, Ints x, Ints w) { return AddPairs(sum, x, w); }
  static JA_INLINE int32_t Shift(int32_t zero) { return zero; }

  static JA_INLINE Sum AddPairs(Sum sum, Ints x, Ints w) {
#ifdef JA_PAIR_PRODUCTS
    return AddPairProducts(sum, x, w);
#else
    return sum + Dot<8>::AddHalves((Dot<8>::Pairs)x * (Dot<8>::Pairs)w);
#endif
  }
#endif
  // `Shift(zero)` is taken off each code before it is stored.
  static constexpr int kInputs = 4 / sizeof(Activation), kBits = 32 / kInputs;
};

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
  JA_UNROLL for (int i = 1; i < kVectors; ++i) include(0, lowest[i]), include(0, highest[i]);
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

// Writes some rows of the padded images, counted through all of them.
template <class Arithmetic>
void PadRows(const ConvolutionPlan& plan, Range rows) {
  using Activation = typename Arithmetic::Activation;
  const int64_t channels = plan.channels, size = plan.columns * channels;
  const int64_t first = Max(plan.first_column, 0), end = Min(plan.first_column + plan.columns, plan.width.inputs);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t image = row / plan.rows, y = plan.first_row + row % plan.rows;
    const bool is_inside = y >= 0 && y < plan.height.inputs && first < end;
    const int64_t before = is_inside ? (first - plan.first_column) * channels : 0;
    int64_t count = is_inside ? (end - first) * channels : 0;
    const float* from = plan.x + (is_inside ? ((image * plan.height.inputs + y) * plan.width.inputs + first) * channels : 0);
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
  }
}

template <class Arithmetic>
class Convolver {
  using Activation = typename Arithmetic::Activation;
  using Sum = typename Arithmetic::Sum;
  static constexpr int kInputs = Arithmetic::kInputs;
  static constexpr bool kRounds = kInputs > 1;
  // Of 16 or 32 registers: 6x2 or 6x4 sums, a row of weights, and an activation with its product.
  static constexpr int kRows = 6;

  struct Pixel {
    const Activation* window;
    float* sums;
    float scale;
    int32_t zero;  // as it is stored
  };

  struct Tap {
    int64_t offset, weight_row;
  };

 public:
  static size_t ScratchBytes(const Convolution& job) {
    const int64_t taps = job.height.taps * job.width.taps;
    return RoundUp(MostEntries(job) * (sizeof(Ints) * kTileVectors + sizeof(int64_t)), 64) + taps * sizeof(Tap) +
           kMostTaskPixels * (sizeof(Pixel) + sizeof(int64_t));
  }

  // Writes `sums[pixels, columns]`, and up to a strip of values after it.
  static void Convolve(const ConvolutionPlan& plan, Range pixels, Range columns, float* sums, void* scratch) {
    Convolver(plan, scratch).Run(pixels, columns, sums);
  }

 private:
  static int64_t MostEntries(const Convolution& job) {
    const int64_t groups = Min(job.groups, CeilDiv(kStrip, job.outputs / job.groups) + 1);
    return job.height.taps * job.width.taps * CeilDiv(job.channels / job.groups * groups, kInputs);
  }

  Convolver(const ConvolutionPlan& plan, void* scratch) : plan_(plan) {
    const int64_t entries = MostEntries(plan);
    weights_ = static_cast<Ints*>(scratch);
    offsets_ = reinterpret_cast<int64_t*>(weights_ + entries * kTileVectors);
    phases_ = offsets_ + entries;
    pixels_ = reinterpret_cast<Pixel*>(phases_ + kMostTaskPixels);
    taps_ = reinterpret_cast<Tap*>(pixels_ + kMostTaskPixels);
  }

  void Run(Range pixels, Range columns, float* sums) {
    const int64_t count = pixels.end - pixels.begin, width = columns.end - columns.begin;
    const bool has_phases = plan_.height.input_dilation > 1 || plan_.width.input_dilation > 1;
    // A strip's last vector may reach into the next pixel's first columns, so those are written later.
    for (int64_t strip = CeilDiv(width, kStrip) - 1; strip >= 0; --strip) {
      const Range own{columns.begin + strip * kStrip, Min(columns.begin + (strip + 1) * kStrip, columns.end)};
      const bool is_first = own.end == columns.end;
      if (is_first || has_phases) ListPhases(pixels);
      for (int64_t first = 0; first < count; ++first) {
        if (has_phases ? phases_[first] == kDone : first > 0) continue;
        if (is_first || has_phases) ListPixels(pixels, first, sums, width);
        WithCount<kTileVectors>(CeilDiv(own.end - own.begin, kLanes), [&](auto vectors) {
          ListEntries<vectors.value>(own);
          Multiply<decltype(vectors)::value>(strip * kStrip, own.end - own.begin, has_phases || width < kStrip);
        });
      }
    }
  }

  static constexpr int64_t kDone = -1;

  template <class F>
  JA_INLINE void ForPixels(Range pixels, F f) const {
    const int64_t width = plan_.width.outputs, height = plan_.height.outputs;
    int64_t x = pixels.begin % width, y = pixels.begin / width % height, image = pixels.begin / width / height;
    WindowStart top = StartOf(plan_.height, y);
    for (int64_t i = 0; i < pixels.end - pixels.begin; ++i) {
      const Window& across = plan_.width;
      f(i, image, top, across.input_dilation > 1 ? StartOf(across, x) : WindowStart{x * across.stride - across.padding, 0});
      if (++x < width) continue;
      x = 0;
      if (++y == height) y = 0, ++image;
      top = StartOf(plan_.height, y);
    }
  }

  void ListPhases(Range pixels) {
    ForPixels(pixels, [&](int64_t i, int64_t, WindowStart top, WindowStart left) {
      phases_[i] = top.phase * plan_.width.input_dilation + left.phase;
    });
  }

  // Lists the pixels that have the phase of pixel `first`, and the taps of that phase.
  void ListPixels(Range pixels, int64_t first, float* sums, int64_t width) {
    const int64_t phase = phases_[first];
    pixel_count_ = 0;
    ForPixels(pixels, [&](int64_t i, int64_t image, WindowStart top, WindowStart left) {
      if (phases_[i] != phase) return;
      phases_[i] = kDone;
      const int64_t row = image * plan_.rows + top.position - plan_.first_row;
      const int64_t place = (row * plan_.columns + left.position - plan_.first_column) * plan_.channels;
      Pixel& pixel = pixels_[pixel_count_++] = {static_cast<const Activation*>(plan_.padded) + place, sums + i * width, 1, 0};
      if constexpr (kRounds) {
        const ImageScale scale = plan_.scales[image];
        pixel.scale = scale.scale;
        pixel.zero = scale.zero - Arithmetic::Shift(scale.zero);
      }
    });
    const auto for_taps = [](const Window& window, int64_t own_phase, auto f) {
      for (int64_t tap = 0; tap < window.taps; ++tap) {
        const int64_t place = own_phase + tap * window.dilation;
        if (place % window.input_dilation != 0) continue;
        f(place / window.input_dilation, (window.reversed ? window.taps - 1 - tap : tap) * window.tap_step);
      }
    };
    tap_count_ = 0;
    for_taps(plan_.height, phase / plan_.width.input_dilation, [&](int64_t y, int64_t upper_row) {
      for_taps(plan_.width, phase % plan_.width.input_dilation, [&](int64_t x, int64_t row) {
        taps_[tap_count_++] = {(y * plan_.columns + x) * plan_.channels, upper_row + row};
      });
    });
  }

  // The bits of one row of the filter, for a vector of columns: floats, or signed codes.
  JA_INLINE Ints WeightRow(int64_t row, int64_t column) const {
    if constexpr (kRounds) {
      return (Ints)(Load<Words>(CodeWords(row / 4, column)) >> row % 4 * 8 & 255) - 128;
    } else {
      const float* values = static_cast<const float*>(plan_.weights) + row * plan_.float_step + column;
      return (Ints)LoadSome(values, 0, static_cast<int>(Min(kLanes, plan_.outputs - column)));
    }
  }

  JA_INLINE const uint32_t* CodeWords(int64_t row, int64_t column) const {
    return static_cast<const uint32_t*>(plan_.weights) + (column / kPanel * plan_.code_rows + row) * kPanel + column % kPanel;
  }

  // Puts a weight at a place of an entry.
  static JA_INLINE Ints Placed(Ints weight, int place) {
    if constexpr (kRounds) return (Ints)(((Words)weight & ((1u << Arithmetic::kBits) - 1)) << place * Arithmetic::kBits);
    return weight;
  }

  template <int kVectors>
  void ListEntries(Range columns) {
    const int64_t depth = plan_.channels / plan_.groups;
    entry_count_ = 0;
    if (plan_.groups == 1 && depth % 4 == 0) {
      for (const Tap* tap = taps_; tap < taps_ + tap_count_; ++tap) ListWholeEntries<kVectors>(*tap, columns.begin);
    } else {
      ListAnyEntries<kVectors>(columns);
    }
    if constexpr (kInputs == 4) {
      JA_UNROLL for (int n = 0; n < kVectors; ++n) totals_[n] = Ints{};
      for (const Ints* w = weights_; w < weights_ + entry_count_ * kVectors; w += kVectors) {
        JA_UNROLL for (int n = 0; n < kVectors; ++n) totals_[n] = Arithmetic::Add(totals_[n], Splat(0x01010101), w[n]);
      }
    }
  }

  // For a tap whose channels fill whole entries.
  template <int kVectors>
  JA_INLINE void ListWholeEntries(Tap tap, int64_t column) {
    const int64_t step = plan_.filter.channel_step, channels = plan_.channels;
    Ints* w = weights_ + entry_count_ * kVectors;
    for (int64_t channel = 0; channel < channels; channel += kInputs) offsets_[entry_count_++] = tap.offset + channel;
    if (kRounds && step == 1) {
      const uint32_t* words = CodeWords(tap.weight_row / 4, column);
      for (int64_t quad = 0; quad < channels / 4; ++quad, words += kPanel, w += 4 / kInputs * kVectors) {
        JA_UNROLL for (int n = 0; n < kVectors; ++n) {
          const Words codes = Load<Words>(words + n * kLanes);
          if constexpr (kInputs == 4) {
            w[n] = (Ints)(codes ^ 0x80808080);
          } else {
            typedef int16_t Pairs __attribute__((vector_size(4 * kLanes)));
            w[n] = (Ints)((Pairs)((codes & 0xFF) | (codes << 8 & 0xFF0000)) - 128);
            w[kVectors + n] = (Ints)((Pairs)((codes >> 16 & 0xFF) | (codes >> 8 & 0xFF0000)) - 128);
          }
        }
      }
      return;
    }
    for (int64_t channel = 0; channel < channels; channel += kInputs, w += kVectors) {
      JA_UNROLL for (int n = 0; n < kVectors; ++n) {
        Ints entry{};
        JA_UNROLL for (int place = 0; place < kInputs; ++place) {
          entry |= Placed(WeightRow(tap.weight_row + (channel + place) * step, column + n * kLanes), place);
        }
        w[n] = entry;
      }
    }
  }

  // An entry takes inputs for as long as they are neighbours in the image, also those of the next tap. A column has
  // zeros for the inputs of other groups.
  template <int kVectors>
  void ListAnyEntries(Range columns) {
    const int64_t depth = plan_.channels / plan_.groups, width = plan_.outputs / plan_.groups;
    Ints lanes{};
    JA_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    int64_t place = kInputs;
    for (const Tap* tap = taps_; tap < taps_ + tap_count_; ++tap) {
      for (int64_t group = columns.begin / width; group * width < columns.end; ++group) {
        const int32_t first = static_cast<int32_t>(Max(group * width - columns.begin, 0));
        const int32_t end = static_cast<int32_t>(Min((group + 1) * width - columns.begin, kStrip));
        for (int64_t channel = 0; channel < depth; ++channel, ++place) {
          const int64_t offset = tap->offset + group * depth + channel;
          if (place == kInputs || offset != offsets_[entry_count_ - 1] + place) {
            JA_UNROLL for (int n = 0; n < kVectors; ++n) weights_[entry_count_ * kVectors + n] = Ints{};
            offsets_[entry_count_++] = offset;
            place = 0;
          }
          JA_UNROLL for (int n = 0; n < kVectors; ++n) {
            const Ints row = WeightRow(tap->weight_row + channel * plan_.filter.channel_step, columns.begin + n * kLanes);
            const Ints is_own = (lanes + n * kLanes >= first) & (lanes + n * kLanes < end);
            weights_[(entry_count_ - 1) * kVectors + n] |= Placed(row & is_own, static_cast<int>(place));
          }
        }
      }
    }
  }

  template <int kVectors>
  void Multiply(int64_t column, int64_t width, bool is_exact) {
    for (int64_t first = 0, height; first < pixel_count_; first += height) {
      // The last tiles share what is missing, since one of very few rows would wait for its weights.
      height = CeilDiv(pixel_count_ - first, CeilDiv(pixel_count_ - first, kRows));
      WithCount<kRows>(height, [&](auto rows) JA_INLINE_LAMBDA {
        MultiplyTile<rows.value, kVectors>(pixels_ + first, column, is_exact ? width : kStrip);
      });
    }
  }

  // The micro-kernel. It stores at most `width` sums for each pixel.
  template <int kHeight, int kVectors>
  __attribute__((noinline)) void MultiplyTile(const Pixel* pixels, int64_t column, int64_t width) const {
    Sum sums[kHeight][kVectors] = {};
    const Activation* windows[kHeight];
    JA_UNROLL for (int m = 0; m < kHeight; ++m) windows[m] = pixels[m].window;
    const Ints* entry = weights_;
    for (const int64_t *offset = offsets_, *end = offsets_ + entry_count_; offset < end; ++offset, entry += kVectors) {
      Ints w[kVectors];
      JA_UNROLL for (int n = 0; n < kVectors; ++n) w[n] = entry[n];
      JA_UNROLL for (int m = 0; m < kHeight; ++m) {
        const Ints x = Splat(Load<int32_t>(windows[m] + *offset));
        JA_UNROLL for (int n = 0; n < kVectors; ++n) sums[m][n] = Arithmetic::Add(sums[m][n], x, w[n]);
      }
    }
    Floats results[kHeight][kVectors];
    JA_UNROLL for (int m = 0; m < kHeight; ++m) {
      JA_UNROLL for (int n = 0; n < kVectors; ++n) {
        if constexpr (kInputs == 4) sums[m][n] -= totals_[n] * pixels[m].zero;
        if constexpr (kRounds) results[m][n] = ToFloats(sums[m][n]) * pixels[m].scale;
        if constexpr (!kRounds) results[m][n] = sums[m][n];
      }
    }
    JA_UNROLL for (int m = 0; m < kHeight; ++m) {
      float* to = pixels[m].sums + column;
      JA_UNROLL for (int n = 0; n + 1 < kVectors; ++n) Store(to + n * kLanes, results[m][n]);
      constexpr int kLast = (kVectors - 1) * kLanes;
      StoreSome(to + kLast, results[m][kVectors - 1], width - kLast);
    }
  }

  const ConvolutionPlan& plan_;
  Ints* weights_;      // [entries, vectors]
  int64_t* offsets_;   // [entries]
  int64_t* phases_;    // of each of the task's pixels, until it is listed
  Pixel* pixels_;
  Tap* taps_;
  int64_t entry_count_ = 0, pixel_count_ = 0, tap_count_ = 0;
  Ints totals_[kTileVectors];  // of each column's codes
};
