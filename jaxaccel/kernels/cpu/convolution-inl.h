// A convolution as a product without a copy of the patches. A strip of the filter becomes a list of entries, each with
// a few inputs' weights and with where those inputs lie in a window. Taps, dilations and groups are all in that list.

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
    return RoundUp(MaxEntries(job) * (sizeof(Ints) * kTileVectors + sizeof(int64_t)), 64) + taps * sizeof(Tap) +
           kMaxTaskPixels * (sizeof(Pixel) + sizeof(int64_t)) +
           (Arithmetic::kSaturates ? spills * taps * sizeof(Spill) : 0);
  }

  // Writes `sums[pixels, columns]`, and up to a strip of values after it.
  static void Convolve(const ConvolutionPlan& plan, Range pixels, Range columns, float* sums, void* scratch) {
    Convolver(plan, scratch).Run(pixels, columns, sums);
  }

 private:
  static int64_t MaxEntries(const Convolution& job) {
    const int64_t groups = Min(job.groups, CeilDiv(kStrip, job.outputs / job.groups) + 1);
    const int64_t taps = job.height.taps * job.width.taps;
    return taps * CeilDiv(job.channels / job.groups * groups, kInputs);
  }

  Convolver(const ConvolutionPlan& plan, void* scratch) : plan_(plan) {
    const int64_t entries = MaxEntries(plan);
    weights_ = static_cast<Ints*>(scratch);
    offsets_ = reinterpret_cast<int64_t*>(weights_ + entries * kTileVectors);
    phases_ = offsets_ + entries;
    pixels_ = reinterpret_cast<Pixel*>(phases_ + kMaxTaskPixels);
    taps_ = reinterpret_cast<Tap*>(pixels_ + kMaxTaskPixels);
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
        const int64_t begin = columns.begin + strip * kStrip;
        const int64_t end = Min(begin + kStrip, columns.end);
        WithCount<kTileVectors>(CeilDiv(end - begin, kLanes), [&](auto vectors) {
          ListEntries<vectors.value>({begin, end});
          PrefetchStrip(strip ? begin - kStrip : columns.end + (strips - 1) * kStrip);
          Multiply<decltype(vectors)::value>(strip * kStrip, end - begin, has_phases || width < kStrip);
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
      if (++y == height) {
        y = 0;
        ++image;
      }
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
    const auto for_taps = [](const Window& window, int64_t axis_phase, auto f) {
      for (int64_t tap = 0; tap < window.taps; ++tap) {
        const int64_t place = axis_phase + tap * window.dilation;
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
    const uint32_t* codes = static_cast<const uint32_t*>(plan_.weights);
    return codes + (column / kPanel * plan_.code_rows + row) * kPanel + column % kPanel;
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
            const Ints row =
                WeightRow(tap->weight_row + channel * plan_.filter.channel_step, columns.begin + n * kLanes);
            const Ints is_in_group = (lanes + n * kLanes >= first) & (lanes + n * kLanes < end);
            weights_[(entry_count_ - 1) * kVectors + n] |= Placed(row & is_in_group, static_cast<int>(place));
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
      WithCount<kRows>(rows, [&](auto tile_height) JA_INLINE_LAMBDA {
        MultiplyTiles<tile_height.value, kVectors>(pixels_ + first, count, column, stored);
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
          JA_UNROLL for (int n = 0; n < kVectors; ++n) {
            sums[m][n] = Arithmetic::Add(sums[m][n], Splat(spill->bytes), w[n]);
          }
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
