// Packed weights times activations that are rounded to int8, with a scale per group.

template <int kFormat>
struct Int8Matmul {
  using Reader = PanelReader<kFormat>;
  using D = Dot<Reader::kBits>;
  using Weights = typename D::Weights;

  // One group of one row. A tile's rows are interleaved group by group, so that it reads one stream.
  struct Block {
    typename D::Activation q[kGroup];
    int32_t start;
    float scale;
    float total;  // of the rounded activations, for formats with minima
  };

  static JA_INLINE Block* TileBlocks(const Matmul& job, int64_t first_row) {
    return static_cast<Block*>(job.blocks) + first_row * job.layer.groups;
  }

  static JA_INLINE void QuantizeGroup(const float* x, Block& block) {
    constexpr int kVectors = kGroup / kLanes;
    // As integers, magnitudes keep their order and NaN is the largest.
    Ints peaks{};
    JA_UNROLL for (int i = 0; i < kVectors; ++i) peaks = Larger(peaks, Load<Ints>(x + i * kLanes) & 0x7FFFFFFF);
    const int32_t peak_bits = MaxLane<int32_t>(peaks);
    const float peak = Load<float>(&peak_bits);
    const bool finite = peak_bits < 0x7F800000;
    Ints q[kVectors] = {}, sums{};
    if (finite && peak > 0x1p-119f) {  // below that, the scale would be subnormal
      const float inverse = 127.0f / peak;
      JA_UNROLL for (int i = 0; i < kVectors; ++i) sums += q[i] = RoundToInts(Load<Floats>(x + i * kLanes) * inverse);
    }
    const int32_t sum = SumLanes<int32_t>(sums);
    D::StoreActivations(q, block.q);
    block.start = D::Start(sum, Reader::kOffset);
    block.scale = finite ? peak / 127.0f : __builtin_nanf("");
    block.total = block.scale * static_cast<float>(sum);
  }

  static void Quantize(const Matmul& job, Range rows) {
    const int64_t inputs = job.layer.inputs;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t first = row - row % kTileRows, height = Min(kTileRows, job.rows - first);
      Block* block = TileBlocks(job, first) + (row - first);
      const float* x = job.x + row * inputs;
      for (int64_t group = 0; group < job.layer.groups; ++group) {
        const int64_t at = group * kGroup;
        if (at + kGroup <= inputs) {
          QuantizeGroup(x + at, block[group * height]);
        } else {
          float padded[kGroup] = {};
          for (int64_t i = at; i < inputs; ++i) padded[i - at] = x[i];
          QuantizeGroup(padded, block[group * height]);
        }
      }
    }
  }

  // The micro-kernel: adds one group's product onto a tile of float sums. `Source` gives the group's weights.
  template <int kRows, int kVectors, int kSumStep, class Source>
  static JA_INLINE void AddGroup(const Source& source, const Block* x, float* sums) {
    Ints dots[kRows][kVectors];
    JA_UNROLL for (int m = 0; m < kRows; ++m) {
      JA_UNROLL for (int n = 0; n < kVectors; ++n) dots[m][n] = Reader::kOffset ? Splat(x[m].start) : Ints{};
    }
    JA_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      Weights w[kVectors];
      JA_UNROLL for (int n = 0; n < kVectors; ++n) w[n] = source.Quad(quad, n);
      JA_UNROLL for (int m = 0; m < kRows; ++m) {
        JA_UNROLL for (int n = 0; n < kVectors; ++n) dots[m][n] = D::Add(dots[m][n], w[n], x[m].q, quad);
      }
    }
    Floats scale[kVectors], minimum[kVectors];
    JA_UNROLL for (int n = 0; n < kVectors; ++n) scale[n] = source.Scale(n), minimum[n] = source.Minimum(n);
    JA_UNROLL for (int m = 0; m < kRows; ++m) {
      const float x_scale = x[m].scale, x_total = x[m].total;
      JA_UNROLL for (int n = 0; n < kVectors; ++n) {
        float* at = sums + m * kSumStep + n * kLanes;
        Floats sum = Load<Floats>(at) + ToFloats(D::Finish(dots[m][n])) * (scale[n] * x_scale);
        if constexpr (Reader::kHasMinimum) sum -= minimum[n] * x_total;
        Store(at, sum);
      }
    }
  }

  struct PackedGroup {
    const Reader& reader;
    int64_t group;
    int column;
    JA_INLINE Weights Quad(int quad, int n) const { return D::Prepare(reader.Codes(group, quad, column + n * kLanes)); }
    JA_INLINE Floats Scale(int n) const { return reader.Scale(group, column + n * kLanes); }
    JA_INLINE Floats Minimum(int n) const { return reader.Minimum(group, column + n * kLanes); }
  };

  struct UnpackedGroup {
    Weights quads[kQuads][kTileVectors];
    Floats scale[kTileVectors], minimum[kTileVectors];
    JA_INLINE Weights Quad(int quad, int n) const { return quads[quad][n]; }
    JA_INLINE Floats Scale(int n) const { return Reader::kHasScale ? scale[n] : Splat(1.0f); }
    JA_INLINE Floats Minimum(int n) const { return Reader::kHasMinimum ? minimum[n] : Floats{}; }
  };

  // Few rows wait for memory, so the panel is read once, in order, and unpacked in registers for each tile.
  static constexpr int kStreamedRows = 2 * kTileRows;
  static constexpr int kGroupsAhead = 4096 / (Reader::kBits * kPanel * 4);

  template <int kRows>
  static JA_INLINE void StreamGroup(const Reader& reader, int64_t group, const Block* x, float* sums, bool prefetch) {
    constexpr int kVectors = kRows == 1 ? 4 : kTileVectors;
    for (int column = 0; column < reader.columns; column += kVectors * kLanes) {
      if (prefetch) reader.template Prefetch<kVectors * kLanes>(group + kGroupsAhead, column);
      AddGroup<kRows, kVectors, kPanel>(PackedGroup{reader, group, column}, x + group * kRows, sums + column);
    }
  }

  static void Stream(const Matmul& job, int64_t panel, Range rows, float* sums) {
    Reader reader(job.layer, panel);
    const int64_t count = rows.end - rows.begin;
    Zero(sums, count * kPanel);
    for (int64_t group = 0; group < job.layer.groups; ++group) {
      reader.Enter(group);
      for (int64_t row = 0; row < count; row += kTileRows) {
        WithCount<kTileRows>(count - row, [&](auto height) {
          StreamGroup<height.value>(reader, group, TileBlocks(job, rows.begin + row), sums + row * kPanel, row == 0);
        });
      }
    }
    WriteOut(job, reader, panel, rows, sums, kPanel, kStrip);
  }

  // Many rows wait for arithmetic, so a chunk is unpacked once, and each strip of it stays in the L1 cache while
  // all the rows pass.
  static constexpr int kChunkGroups = 16, kStrips = kPanel / kStrip;
  struct Scratch {
    UnpackedGroup chunk[kStrips][kChunkGroups];
    float sums[kMaxTaskRows * kPanel];  // [strip, row, kStrip]
  };
  static_assert(sizeof(Scratch) <= kMatmulScratchBytes && kMaxTaskRows % kTileRows == 0);

  static void Unpack(Reader& reader, Range groups, Scratch& scratch) {
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      reader.Enter(group);
      for (int column = 0; column < reader.columns; column += kStrip) {
        reader.template Prefetch<kStrip>(group + kGroupsAhead, column);
        const PackedGroup from{reader, group, column};
        UnpackedGroup& to = scratch.chunk[column / kStrip][group - groups.begin];
        JA_UNROLL for (int n = 0; n < kTileVectors; ++n) {
          JA_UNROLL for (int quad = 0; quad < kQuads; ++quad) to.quads[quad][n] = from.Quad(quad, n);
          if constexpr (Reader::kHasScale) to.scale[n] = from.Scale(n);
          if constexpr (Reader::kHasMinimum) to.minimum[n] = from.Minimum(n);
        }
      }
    }
  }

  template <int kRows>
  static __attribute__((noinline)) void AddChunk(const UnpackedGroup* w, const Block* x, int64_t groups, float* sums) {
    for (int64_t i = 0; i < groups; ++i) AddGroup<kRows, kTileVectors, kStrip>(w[i], x + i * kRows, sums);
  }

  static void Blocked(const Matmul& job, int64_t panel, Range rows, Scratch& scratch) {
    Reader reader(job.layer, panel);
    const int64_t count = rows.end - rows.begin;
    Zero(scratch.sums, count * kPanel);
    for (int64_t first = 0; first < job.layer.groups; first += kChunkGroups) {
      const int64_t groups = Min(kChunkGroups, job.layer.groups - first);
      Unpack(reader, {first, first + groups}, scratch);
      for (int strip = 0; strip * kStrip < reader.columns; ++strip) {
        for (int64_t row = 0; row < count; row += kTileRows) {
          WithCount<kTileRows>(count - row, [&](auto height) {
            AddChunk<height.value>(scratch.chunk[strip], TileBlocks(job, rows.begin + row) + first * height.value,
                                   groups, scratch.sums + (strip * count + row) * kStrip);
          });
        }
      }
    }
    WriteOut(job, reader, panel, rows, scratch.sums, kStrip, count * kStrip);
  }

  static void MultiplyPanel(const Matmul& job, int64_t panel, Range rows, void* scratch) {
    if (rows.end - rows.begin <= kStreamedRows) return Stream(job, panel, rows, static_cast<float*>(scratch));
    Blocked(job, panel, rows, *static_cast<Scratch*>(scratch));
  }
};
