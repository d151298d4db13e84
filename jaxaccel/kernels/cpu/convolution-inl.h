// A convolution as a product without a copy of the patches. A strip of the filter becomes a list of entries, each with
// a few inputs' weights and with where those inputs lie in a window. Taps, dilations and groups are all in that list.

// An arithmetic has the type of an `Activation` in the padded image, which for integers is a code less `Shift(zero)`.
// `Add` adds the products of an entry's inputs, which fill a lane, to a tile of `kRows` pixels.
struct FloatArithmetic {
  using Activation = float;
  using Sum = Floats;
  static constexpr int kRows = 6;  // of 16 or 32 registers: 6x2 or 6x4 sums, a row of weights, and an activation
  static constexpr bool kSaturates = false;
  static JA_INLINE Sum Add(Sum sum, Ints x, Ints w) { return sum + (Floats)x * (Floats)w; }
};

#ifdef JA_QUAD_PRODUCTS
struct ByteArithmetic {
  using Activation = uint8_t;
  using Sum = Ints;
  static constexpr int kRows = 6;
  static constexpr bool kSaturates = false;
  static JA_INLINE Sum Add(Sum sum, Ints x, Ints w) { return AddQuadProducts(sum, x, w); }
  static JA_INLINE int32_t Shift(int32_t) { return kQuadShift; }
};
using ExactArithmetic = ByteArithmetic;
#else
struct ExactArithmetic {
  using Activation = int16_t;
  using Sum = Ints;
  static constexpr int kRows = 6;
  static constexpr bool kSaturates = false;
  static JA_INLINE int32_t Shift(int32_t zero) { return zero; }
  static JA_INLINE Sum Add(Sum sum, Ints x, Ints w) {
#ifdef JA_PAIR_PRODUCTS
    return AddPairProducts(sum, x, w);
#else
    return sum + Dot<8>::AddHalves((Dot<8>::Pairs)x * (Dot<8>::Pairs)w);
#endif
  }
};
#endif

#ifdef JA_SATURATING_BYTES
// x86 without VNNI has a byte instruction that is a quarter faster, and exact unless the two activations of a pair sum
// to more than 256. After a ReLU few do, and what they have over that is spilled, and added apart.
struct ByteArithmetic {
  using Activation = uint8_t;
  using Sum = Ints;
  static constexpr int kRows = kLanes == 8 ? 5 : 6;  // It needs a register of ones too.
  static constexpr bool kSaturates = true;
  static JA_INLINE Sum Add(Sum sum, Ints x, Ints w) { return Pinned(sum + Dot<6>::Widened(MultiplyBytes((Words)x, w))); }
  static JA_INLINE int32_t Shift(int32_t) { return 0; }

  static JA_INLINE bool HasAnyByte(const uint8_t* vector) { return HasAny(Load<Ints>(vector)); }

  // Moves what the pairs of a row have over 256 to `excess`, which is written only for the pixels that it marks.
  // Returns how many pairs that were.
  static JA_INLINE int64_t Spill(uint8_t* codes, int64_t pixels, int64_t channels, uint8_t* excess, bool* is_marked) {
    __builtin_memset(is_marked, 0, pixels);
    const int64_t count = pixels * channels;
    int64_t spilled = 0;
    for (int64_t first = 0; first < count; first += sizeof(Words)) {
      const int64_t end = Min(first + sizeof(Words), count);
      const auto sums = [&] { return (Shorts)MultiplyBytes(Load<Words>(codes + first), Splat(0x01010101)); };
      if (end - first == sizeof(Words) && !HasAny((Ints)(sums() > 256))) continue;
      for (int64_t i = first; i < end; i += 2) {
        if (codes[i] + codes[i + 1] <= 256) continue;
        const int64_t pixel = i / channels;
        if (!is_marked[pixel]) __builtin_memset(excess + pixel * channels, 0, channels);
        is_marked[pixel] = true;
        excess[i] = static_cast<uint8_t>(codes[i] + codes[i + 1] - 256);
        codes[i] -= excess[i];
        ++spilled;
      }
    }
    return spilled;
  }
};
#elif !defined(JA_QUAD_PRODUCTS)
using ByteArithmetic = ExactArithmetic;
#endif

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
    if constexpr (Arithmetic::kSaturates) {
      spilled += Arithmetic::Spill(to, plan.columns, channels, plan.excess + row * size, plan.has_excess + row * plan.columns);
    }
  }
  return spilled;
}

template <class Arithmetic>
class Convolver {
  using Activation = typename Arithmetic::Activation;
  using Sum = typename Arithmetic::Sum;
  static constexpr int kInputs = 4 / sizeof(Activation), kBits = 32 / kInputs;  // of one entry, and of each
  static constexpr bool kRounds = kInputs > 1;
  static constexpr int kRows = Arithmetic::kRows;

  struct Spill {
    int32_t entry, bytes;
  };

  struct Pixel {
    int64_t place;  // in the padded images
    const Activation* window;
    float* sums;
    float scale;
    int32_t zero;  // as it is stored
    const Spill *spills, *spill_end;
  };

  struct Tap {
    int64_t place;  // in pixels
    int64_t offset, weight_row;
  };

 public:
  static size_t ScratchBytes(const Convolution& job, int64_t spills) {
    const int64_t taps = job.height.taps * job.width.taps;
    return RoundUp(MostEntries(job) * (sizeof(Ints) * kTileVectors + sizeof(int64_t)), 64) + taps * sizeof(Tap) +
           kMostTaskPixels * (sizeof(Pixel) + sizeof(int64_t)) + (Arithmetic::kSaturates ? spills * taps * sizeof(Spill) : 0);
  }

  // Writes `sums[pixels, columns]`, and up to a strip of values after it.
  static void Convolve(const ConvolutionPlan& plan, Range pixels, Range columns, float* sums, void* scratch) {
    Convolver(plan, scratch).Run(pixels, columns, sums);
  }

 private:
  static int64_t MostEntries(const Convolution& job) {
    const int64_t groups = Min(job.groups, CeilDiv(kStrip, job.outputs / job.groups) + 1);
    const int64_t taps = job.height.taps * job.width.taps;
    return taps * CeilDiv(job.channels / job.groups * groups, kInputs);
  }

  Convolver(const ConvolutionPlan& plan, void* scratch) : plan_(plan) {
    const int64_t entries = MostEntries(plan);
    weights_ = static_cast<Ints*>(scratch);
    offsets_ = reinterpret_cast<int64_t*>(weights_ + entries * kTileVectors);
    phases_ = offsets_ + entries;
    pixels_ = reinterpret_cast<Pixel*>(phases_ + kMostTaskPixels);
    taps_ = reinterpret_cast<Tap*>(pixels_ + kMostTaskPixels);
    spills_ = reinterpret_cast<Spill*>(taps_ + plan.height.taps * plan.width.taps);
  }

  void Run(Range pixels, Range columns, float* sums) {
    const int64_t count = pixels.end - pixels.begin, width = columns.end - columns.begin;
    const bool has_phases = plan_.height.input_dilation > 1 || plan_.width.input_dilation > 1;
    const int64_t strips = CeilDiv(width, kStrip);
    if (has_phases) ListPhases(pixels);
    for (int64_t first = 0; first < (has_phases ? count : 1); ++first) {
      if (has_phases && phases_[first] == kDone) continue;
      ListPixels(pixels, has_phases ? phases_[first] : kAll, sums, width);
      // A strip's last vector may reach into the next pixel's first columns, so those are written later.
      for (int64_t strip = strips - 1; strip >= 0; --strip) {
        const Range own{columns.begin + strip * kStrip, Min(columns.begin + (strip + 1) * kStrip, columns.end)};
        WithCount<kTileVectors>(CeilDiv(own.end - own.begin, kLanes), [&](auto vectors) {
          ListEntries<vectors.value>(own);
          PrefetchStrip(strip ? own.begin - kStrip : columns.end + (strips - 1) * kStrip);
          Multiply<decltype(vectors)::value>(strip * kStrip, own.end - own.begin, has_phases || width < kStrip);
        });
      }
    }
  }

  static constexpr int64_t kDone = -1, kAll = -2;

  template <class F>
  JA_INLINE void ForPixels(Range pixels, F f) const {
    const int64_t width = plan_.width.outputs, height = plan_.height.outputs;
    int64_t x = pixels.begin % width, y = pixels.begin / width % height, image = pixels.begin / width / height;
    WindowStart top = StartOf(plan_.height, y);
    WindowStart left = StartOf(plan_.width, x);
    const int64_t period = plan_.width.input_dilation;
    const WindowStart step{plan_.width.stride / period, plan_.width.stride % period};
    for (int64_t i = 0; i < pixels.end - pixels.begin; ++i) {
      f(i, image, top, left);
      left = {left.position + step.position, left.phase + step.phase};
      if (left.phase >= period) left = {left.position + 1, left.phase - period};
      if (++x < width) continue;
      x = 0;
      left = StartOf(plan_.width, 0);
      if (++y == height) y = 0, ++image;
      top = StartOf(plan_.height, y);
    }
  }

  void ListPhases(Range pixels) {
    ForPixels(pixels, [&](int64_t i, int64_t, WindowStart top, WindowStart left) {
      phases_[i] = top.phase * plan_.width.input_dilation + left.phase;
    });
  }

  // Lists the pixels of one phase, and its taps.
  void ListPixels(Range pixels, int64_t phase, float* sums, int64_t width) {
    pixel_count_ = 0;
    ForPixels(pixels, [&](int64_t i, int64_t image, WindowStart top, WindowStart left) {
      if (phase != kAll && phases_[i] != phase) return;
      phases_[i] = kDone;
      const int64_t row = image * plan_.rows + top.position - plan_.first_row;
      const int64_t place = row * plan_.columns + left.position - plan_.first_column;
      const Activation* window = static_cast<const Activation*>(plan_.padded) + place * plan_.channels;
      Pixel& pixel = pixels_[pixel_count_++] = {place, window, sums + i * width, 1, 0, nullptr, nullptr};
      if constexpr (kRounds) {
        const ImageScale scale = plan_.scales[image];
        pixel.scale = scale.scale;
        pixel.zero = scale.zero - Arithmetic::Shift(scale.zero);
        has_zeros_ |= pixel.zero != 0;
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
    for_taps(plan_.height, Max(phase, 0) / plan_.width.input_dilation, [&](int64_t y, int64_t upper_row) {
      for_taps(plan_.width, Max(phase, 0) % plan_.width.input_dilation, [&](int64_t x, int64_t row) {
        taps_[tap_count_++] = {y * plan_.columns + x, (y * plan_.columns + x) * plan_.channels, upper_row + row};
      });
    });
    if constexpr (Arithmetic::kSaturates) ListSpills();
  }

  // The arithmetic that spills gets only filters whose entries are whole.
  void ListSpills() {
    const int64_t quads = plan_.channels / 4;
    Spill* next = spills_;
    for (Pixel* pixel = pixels_; pixel < pixels_ + pixel_count_; ++pixel) {
      pixel->spills = next;
      for (int64_t tap = 0, taps = tap_count_; tap < taps; ++tap) {
        const int64_t place = pixel->place + taps_[tap].place;
        if (!plan_.has_excess[place]) continue;
        const uint8_t* excess = plan_.excess + place * plan_.channels;
        for (int64_t first = 0; first < quads; first += kLanes) {
          if (first + kLanes <= quads && !Arithmetic::HasAnyByte(excess + first * 4)) continue;
          for (int64_t quad = first; quad < Min(first + kLanes, quads); ++quad) {
            const int32_t bytes = Load<int32_t>(excess + quad * 4);
            if (bytes) *next++ = {static_cast<int32_t>(tap * quads + quad), bytes};
          }
        }
      }
      pixel->spill_end = next;
    }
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
    if constexpr (kRounds) return (Ints)(((Words)weight & ((1u << kBits) - 1)) << place * kBits);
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
      // The products with each image's code of zero are taken off afterwards.
      Ints totals[kVectors] = {};
      for (const Ints* w = weights_; has_zeros_ && w < weights_ + entry_count_ * kVectors; w += kVectors) {
        JA_UNROLL for (int n = 0; n < kVectors; ++n) totals[n] = Arithmetic::Add(totals[n], Splat(0x01010101), w[n]);
      }
      JA_UNROLL for (int n = 0; n < kVectors; ++n) totals_[n] = totals[n];
    }
  }

  // For a tap whose channels fill whole entries.
  template <int kVectors>
  JA_INLINE void ListWholeEntries(Tap tap, int64_t column) {
    const int64_t step = plan_.filter.channel_step, channels = plan_.channels;
    Ints* w = weights_ + entry_count_ * kVectors;
    int64_t* offsets = offsets_ + entry_count_;
    for (int64_t entry = 0; entry < channels / kInputs; ++entry) offsets[entry] = tap.offset + entry * kInputs;
    entry_count_ += channels / kInputs;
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

  // The codes of the strip that comes next are fetched a few rows with each tile, since they lie too far apart for the
  // hardware to foresee.
  void PrefetchStrip(int64_t column) {
    const bool exists = kRounds && column < plan_.outputs;
    next_codes_ = exists ? reinterpret_cast<const char*>(CodeWords(0, column)) : nullptr;
    next_rows_ = exists ? plan_.code_rows : 0;
  }

  template <int kVectors>
  void Multiply(int64_t column, int64_t width, bool is_exact) {
    rows_per_tile_ = CeilDiv(next_rows_, CeilDiv(pixel_count_, kRows));
    const int64_t stored = is_exact ? width : kStrip;
    // The last tiles share what is missing, since one of very few rows would wait for its weights.
    const int64_t tiles = CeilDiv(pixel_count_, kRows), height = CeilDiv(pixel_count_, tiles);
    const int64_t tall = pixel_count_ - tiles * (height - 1);
    const auto run = [&](int64_t first, int64_t count, int64_t rows) JA_INLINE_LAMBDA {
      WithCount<kRows>(rows, [&](auto own) JA_INLINE_LAMBDA {
        MultiplyTiles<own.value, kVectors>(pixels_ + first, count, column, stored);
      });
    };
    run(0, tall, height);
    run(tall * height, tiles - tall, height - 1);
  }

  template <int kHeight, int kVectors>
  __attribute__((noinline)) void MultiplyTiles(const Pixel* pixels, int64_t count, int64_t column, int64_t width) {
    for (; count > 0; --count, pixels += kHeight) MultiplyTile<kHeight, kVectors>(pixels, column, width);
  }

  // The micro-kernel. It stores at most `width` sums for each pixel.
  template <int kHeight, int kVectors>
  JA_INLINE void MultiplyTile(const Pixel* pixels, int64_t column, int64_t width) {
    Sum sums[kHeight][kVectors] = {};
    const Activation* windows[kHeight];
    JA_UNROLL for (int m = 0; m < kHeight; ++m) windows[m] = pixels[m].window;
    const Ints* entry = weights_;
    const auto add_entry = [&](int64_t offset) JA_INLINE_LAMBDA {
      Ints w[kVectors];
      JA_UNROLL for (int n = 0; n < kVectors; ++n) w[n] = *entry++;
      JA_UNROLL for (int m = 0; m < kHeight; ++m) {
        const Ints x = Splat(Load<int32_t>(windows[m] + offset));
        JA_UNROLL for (int n = 0; n < kVectors; ++n) sums[m][n] = Arithmetic::Add(sums[m][n], x, w[n]);
      }
    };
    const int64_t *offset = offsets_, *end = offsets_ + entry_count_;
    const char* codes = next_codes_;
    const int64_t fetched = Min(Min(next_rows_, rows_per_tile_), entry_count_ / 4);
    // Unrolled, the loop is a fifth faster. Short tiles are too few to be worth the code.
    constexpr bool kUnrolls = kHeight + 1 >= kRows;
    for (const char* fetched_end = codes + fetched * kPanel * 4; kUnrolls && end - offset >= 4; offset += 4) {
      if (codes < fetched_end) {
        JA_UNROLL for (int byte = 0; byte < kStrip * 4; byte += 64) __builtin_prefetch(codes + byte, 0, 2);
        codes += kPanel * 4;
      }
      JA_UNROLL for (int i = 0; i < 4; ++i) add_entry(offset[i]);
    }
    while (offset < end) add_entry(*offset++);
    next_rows_ -= (codes - next_codes_) / (kPanel * 4);
    next_codes_ = codes;
    JA_UNROLL for (int m = 0; m < kHeight; ++m) {
      const Pixel& pixel = pixels[m];
      if constexpr (Arithmetic::kSaturates) {
        for (const Spill* spill = pixel.spills; __builtin_expect(spill < pixel.spill_end, 0); ++spill) {
          const Ints* w = weights_ + spill->entry * kVectors;
          JA_UNROLL for (int n = 0; n < kVectors; ++n) sums[m][n] = Arithmetic::Add(sums[m][n], Splat(spill->bytes), w[n]);
        }
      }
      if constexpr (kInputs == 4) {
        if (pixel.zero != 0) {
          JA_UNROLL for (int n = 0; n < kVectors; ++n) sums[m][n] -= totals_[n] * pixel.zero;
        }
      }
      float* to = pixel.sums + column;
      const float scale = pixel.scale;
      JA_UNROLL for (int n = 0; n < kVectors; ++n) {
        Floats result;
        if constexpr (kRounds) result = ToFloats(sums[m][n]) * scale;
        if constexpr (!kRounds) result = sums[m][n];
        StoreSome(to + n * kLanes, result, n + 1 < kVectors ? kLanes : width - n * kLanes);
      }
    }
  }

  const ConvolutionPlan& plan_;
  Ints* weights_;      // [entries, vectors]
  int64_t* offsets_;   // [entries]
  int64_t* phases_;    // of each of the task's pixels, until it is listed
  Pixel* pixels_;
  Tap* taps_;
  Spill* spills_;
  int64_t entry_count_ = 0, pixel_count_ = 0, tap_count_ = 0;
  bool has_zeros_ = false;
  const char* next_codes_ = nullptr;
  int64_t next_rows_ = 0, rows_per_tile_ = 0;
  Ints totals_[kTileVectors];  // of each column's codes
};

// `sums` are `[rows, width]` without gaps. The rows of `out` and of any residual lie `step` apart.
void FinishPlainly(const PlainSteps& steps, int64_t rows, int64_t width, const float* sums, float* out, int64_t step) {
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
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(out + column) + 4 * 4 * step));
        if (has_residual.value) __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(residual + column) + 4 * 4 * step));
        JA_UNROLL for (int i = 0; i < 16; i += kLanes) finish(column + i, kLanes);
      }
      for (; column < width; column += kLanes) finish(column, static_cast<int>(Min(kLanes, width - column)));
    }
  };
  steps.residual ? all_rows(Count<1>{}) : all_rows(Count<0>{});
}
