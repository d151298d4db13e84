// Reading the codes and scales of one panel, as `formats/layout.py` stores them.

constexpr int kQuads = kGroup / 4;

template <int kFormat>
class PanelReader {
 public:
  static constexpr int kBits = kFormats[kFormat].bits, kOffset = kFormats[kFormat].offset;
  static constexpr Scales kScales = kFormats[kFormat].scales;
  static constexpr bool kHasScale = kScales != Scales::kColumn, kHasMinimum = kScales == Scales::kSuper;

  PanelReader(const Layer& layer, int64_t panel)
      : columns(static_cast<int>(Min(kPanel, layer.outputs - panel * kPanel))),
        codes_(layer.codes + panel * layer.code_rows * kPanel),
        scales_(layer.scales + panel * layer.scale_rows * kPanel),
        gain_(layer.gain) {}

  const int columns;  // without padding

  // Call this for each group in turn, from the start of a super-block, before asking for its scales.
  JA_INLINE void Enter(int64_t group) {
    if constexpr (kScales == Scales::kSuper) {
      if (group % kGroupsPerSuper != 0) return;
      for (int column = 0; column < kPanel; column += kLanes) {
        Words bits{};
        JA_UNROLL for (int i = 0; i < kGroupsPerSuper; ++i) {
          bits |= LoadWidened(ScaleRow(group + i) + column) >> 12 << 4 * i;
        }
        Store(d_ + column, HalfBitsToFloats(bits));
        Store(dmin_ + column, HalfBitsToFloats(bits >> 16));
      }
    }
  }

  // Four consecutive inputs of `kLanes` columns, a code to a byte.
  JA_INLINE Words Codes(int64_t group, int quad, int column) const {
    constexpr int kFields = 8 / kBits;
    const Words word = Load<Words>(codes_ + (group * kBits + quad / kFields) * kPanel + column);
    return word >> (quad % kFields * kBits) & ((1u << kBits) - 1) * 0x01010101u;
  }

  JA_INLINE Floats Scale(int64_t group, int column) const {
    if constexpr (kScales == Scales::kColumn) return Splat(1.0f);
    if constexpr (kScales == Scales::kGroup) return LoadHalves(ScaleRow(group) + column);
    return Load<Floats>(d_ + column) * ToFloats((Ints)(LoadWidened(ScaleRow(group) + column) & 63));
  }

  JA_INLINE Floats Minimum(int64_t group, int column) const {
    if constexpr (!kHasMinimum) return Floats{};
    return Load<Floats>(dmin_ + column) * ToFloats((Ints)(LoadWidened(ScaleRow(group) + column) >> 6 & 63));
  }

  // What multiplies a whole column.
  JA_INLINE Floats Gain(int column) const {
    if constexpr (kScales != Scales::kColumn) return Splat(gain_);
    return gain_ * (Floats)(LoadWidened(ScaleRow(0) + column) | LoadWidened(ScaleRow(1) + column) << 16);
  }

  // Asks for the share of a later group's bytes that `kColumns` columns make, in the order of memory. The address
  // is an integer because it may lie past the array, which a prefetch ignores.
  template <int kColumns>
  JA_INLINE void Prefetch(int64_t group, int column) const {
    const uintptr_t codes = reinterpret_cast<uintptr_t>(codes_) + (group * kPanel + column) * kBits * 4;
    JA_UNROLL for (int byte = 0; byte < kColumns * kBits * 4; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(codes + byte));
    }
    if constexpr (kHasScale) {
      // A K type reads a whole super-block of scales at its first group.
      const int64_t row = group + (kScales == Scales::kSuper ? kGroupsPerSuper : 0);
      const uintptr_t scales = reinterpret_cast<uintptr_t>(scales_) + (row * kPanel + column) * 2;
      JA_UNROLL for (int byte = 0; byte < kColumns * 2; byte += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(scales + byte));
      }
    }
  }

 private:
  JA_INLINE const uint16_t* ScaleRow(int64_t row) const { return scales_ + row * kPanel; }

  const uint32_t* codes_;
  const uint16_t* scales_;
  float gain_;
  alignas(64) float d_[kPanel], dmin_[kPanel];
};

// Stores the first `count` lanes, where that may be more or fewer than there are.
JA_INLINE void StoreSome(float* to, Floats value, int64_t count) {
  if (count >= kLanes) return Store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

JA_INLINE void Zero(float* to, int64_t count) { __builtin_memset(to, 0, count * sizeof(float)); }

// Writes a panel's sums to the output, times each column's gain.
template <class Reader>
void WriteOut(const Matmul& job, const Reader& reader, int64_t panel, Range rows, const float* sums, int64_t row_step,
              int64_t strip_step) {
  for (int64_t row = rows.begin; row < rows.end; ++row, sums += row_step) {
    float* out = job.out + row * job.layer.outputs + panel * kPanel;
    for (int column = 0; column < reader.columns; column += kLanes) {
      const Floats sum = Load<Floats>(sums + column / kStrip * strip_step + column % kStrip);
      StoreSome(out + column, sum * reader.Gain(column), reader.columns - column);
    }
  }
}
