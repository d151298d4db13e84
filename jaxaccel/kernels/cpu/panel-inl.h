// Reading the codes and scales of one panel, as `formats/layout.py` stores them.

constexpr int kQuads = kGroup / 4;

template <int kFormat>
class PanelReader {
 public:
  static constexpr int kBits = kFormats[kFormat].bits, kOffset = kFormats[kFormat].offset;
  static constexpr Scales kScales = kFormats[kFormat].scales;
  static constexpr Element kElement = kFormats[kFormat].element;
  static constexpr bool kHasScale = kScales != Scales::kColumn;
  static constexpr bool kHasMinimum = kScales == Scales::kSuper || kScales == Scales::kPair;
  static constexpr int kSubgroups = kScales == Scales::kHalves ? 2 : 1;  // the runs of a group with a scale each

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
        Store(d_ + column, LowHalves(bits));
        Store(dmin_ + column, LowHalves(bits >> 16));
      }
    } else if constexpr (kScales == Scales::kHalves) {
      if (group % kGroupsPerSuper != 0) return;
      const uint16_t* row = ScaleRow(ScaleRows(kScales, group) + kGroupsPerSuper);
      for (int column = 0; column < kPanel; column += kLanes) Store(d_ + column, LoadHalves(row + column));
    }
  }

  // Four consecutive inputs of `kLanes` columns, a code to a byte.
  JA_INLINE Words Codes(int64_t group, int quad, int column) const {
    if constexpr (kBits == 5 || kBits == 6) {
      return Field<4, 0>(group * kBits, quad, column) | Field<kBits - 4, 4>(group * kBits + 4, quad, column);
    } else {
      return Field<kBits, 0>(group * kBits, quad, column);
    }
  }

  // One input of `kLanes` columns of a weight that is floats.
  JA_INLINE Floats Value(int64_t group, int input, int column) const {
    const Words word = Load<Words>(codes_ + (group * kBits + input * kBits / 32) * kPanel + column);
    if constexpr (kElement == Element::kFloat16) return LowHalves(word >> input % 2 * 16);
    if constexpr (kElement == Element::kBfloat16) return (Floats)(input % 2 ? word & 0xFFFF0000 : word << 16);
    return (Floats)word;
  }

  JA_INLINE Floats Scale(int64_t group, int column, int subgroup) const {
    if constexpr (kScales == Scales::kColumn) return Splat(1.0f);
    const uint16_t* row = ScaleRow(ScaleRows(kScales, group)) + column;
    if constexpr (kScales == Scales::kSuper) return Load<Floats>(d_ + column) * ToFloats((Ints)(LoadWidened(row) & 63));
    if constexpr (kScales == Scales::kHalves) {
      return Load<Floats>(d_ + column) * ToFloats((Ints)(LoadWidened(row) << (24 - 8 * subgroup)) >> 24);
    }
    return LoadHalves(row);
  }

  JA_INLINE Floats Minimum(int64_t group, int column) const {
    if constexpr (!kHasMinimum) return Floats{};
    if constexpr (kScales == Scales::kPair) return LoadHalves(ScaleRow(2 * group + 1) + column);
    return Load<Floats>(dmin_ + column) * ToFloats((Ints)(LoadWidened(ScaleRow(group) + column) >> 6 & 63));
  }

  // What multiplies a whole column.
  JA_INLINE Floats Gain(int column) const {
    if constexpr (kScales != Scales::kColumn) return Splat(gain_);
    return gain_ * (Floats)(LoadWidened(ScaleRow(0) + column) | LoadWidened(ScaleRow(1) + column) << 16);
  }

  // Asks for the share of a later group's bytes that `kColumns` columns make, in the order of memory.
  template <int kColumns>
  JA_INLINE void Prefetch(int64_t group, int column, bool to_l1 = false) const {
    const uintptr_t codes = reinterpret_cast<uintptr_t>(codes_) + (group * kPanel + column) * kBits * 4;
    JA_UNROLL for (int byte = 0; byte < kColumns * kBits * 4; byte += 64) PrefetchLine(codes + byte, to_l1);
    if (kHasScale && (kScales != Scales::kBlock || group % kGroupsPerSuper < 2)) {
      // A K type reads a super-block's scales at its first group. Where rows outnumber groups, some are asked twice.
      constexpr int kRows = kScales == Scales::kPair || kScales == Scales::kHalves ? 2 : 1;
      const int64_t row = ScaleRows(kScales, group + kGroupsPerSuper);
      const uintptr_t scales = reinterpret_cast<uintptr_t>(scales_) + (row * kPanel + column * kRows) * 2;
      JA_UNROLL for (int byte = 0; byte < kColumns * kRows * 2; byte += 64) PrefetchLine(scales + byte, to_l1);
    }
  }

  // For a panel that ends in padding: asks for just these columns of some later groups.
  template <int kGroups, int kColumns>
  JA_INLINE void PrefetchColumns(int64_t group, int column, bool to_l1) const {
    const uintptr_t codes = reinterpret_cast<uintptr_t>(codes_) + (group * kBits * kPanel + column) * 4;
    const uintptr_t scales = reinterpret_cast<uintptr_t>(scales_) + (ScaleRows(kScales, group) * kPanel + column) * 2;
    JA_UNROLL for (int byte = 0; byte < kColumns * 4; byte += 64) {
      JA_UNROLL for (int row = 0; row < kGroups * kBits; ++row) {
        PrefetchLine(codes + row * kPanel * 4 + byte, to_l1);
      }
      if (kHasScale) PrefetchLine(scales + byte / 2, to_l1);
    }
  }

 private:
  // A quad's fields of this width, from the words that begin at `row`, moved to bit `kPlace` of each byte.
  template <int kWidth, int kPlace>
  JA_INLINE Words Field(int64_t row, int quad, int column) const {
    constexpr int kFields = 8 / kWidth;
    const Words word = Load<Words>(codes_ + (row + quad / kFields) * kPanel + column);
    const int shift = quad % kFields * kWidth - kPlace;
    return (shift < 0 ? word << -shift : word >> shift) & (((1u << kWidth) - 1) << kPlace) * 0x01010101u;
  }

  JA_INLINE const uint16_t* ScaleRow(int64_t row) const { return scales_ + row * kPanel; }

  const uint32_t* codes_;
  const uint16_t* scales_;
  float gain_;
  alignas(64) float d_[kPanel], dmin_[kPanel];
};

JA_INLINE void Zero(float* to, int64_t count) { __builtin_memset(to, 0, count * sizeof(float)); }

// Writes a panel's sums to the output, times each column's gain, and through the program that follows the product.
template <class Reader>
void WriteOut(const Matmul& job, const Reader& reader, int64_t panel, Range rows, const float* sums, int64_t row_step,
              int64_t strip_step) {
  if (job.after) {
    alignas(64) float gains[kPanel];
    for (int column = 0; column < kPanel; column += kLanes) Store(gains + column, reader.Gain(column));
    return RunAfter(job, panel, reader.columns, rows, {sums, row_step, strip_step, gains});
  }
  for (int64_t row = rows.begin; row < rows.end; ++row, sums += row_step) {
    float* out = job.out + row * job.layer.outputs + panel * kPanel;
    for (int column = 0; column < reader.columns; column += kLanes) {
      const Floats sum = Load<Floats>(sums + column / kStrip * strip_step + column % kStrip);
      StoreSome(out + column, sum * reader.Gain(column), reader.columns - column);
    }
  }
}
