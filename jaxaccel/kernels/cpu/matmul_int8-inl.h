// Packed weights times activations that are rounded to int8, with a scale per group.

template <int kFormat>
struct Int8Matmul {
  using Reader = PanelReader<kFormat>;
  using D = Dot<Reader::kBits>;
  using Weights = typename D::Weights;

  // Where 2-bit weights have no scale per group, two groups of activations share one, which halves the float work.
  // `Format.activation_span` is the same in Python.
  static constexpr bool kHasWideScales = Reader::kScales == Scales::kColumn || Reader::kScales == Scales::kBlock;
  static constexpr int kSpan = Reader::kBits == 2 && kHasWideScales ? 2 : 1;
  static constexpr int kSpanInputs = kSpan * kGroup;
  static constexpr int kSubgroups = Reader::kSubgroups;

  // One group of one row. A tile's rows are interleaved group by group, so that it reads one stream.
  struct Block {
    typename D::Activation q[kGroup];
    int32_t start[kSubgroups];  // the first group of a span holds these three for all of it
    float scale;
    float total;  // of the rounded activations, for formats with minima
  };

  static constexpr size_t kBlockBytes = sizeof(Block);

  static JA_INLINE Block* TileBlocks(const Matmul& job, int64_t first_row) {
    return static_cast<Block*>(job.blocks) + first_row * job.layer.groups;
  }

  // Calls `f(group, count)` for each span. Only the last may be short.
  template <class F>
  static JA_INLINE void ForSpans(int64_t groups, F&& f) {
    for (int64_t group = 0; group < groups; group += kSpan) {
      WithCount<kSpan>(groups - group, [&](auto span) JA_INLINE_LAMBDA { f(group, span); });
    }
  }

  template <int kGroups>
  static JA_INLINE void QuantizeSpan(const float* x, Block* blocks, int64_t block_step) {
    constexpr int kVectors = kGroups * kGroup / kLanes;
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
    JA_UNROLL for (int i = 0; i < kGroups; ++i) D::StoreActivations(q + i * kGroup / kLanes, blocks[i * block_step].q);
    int32_t last = 0;
    if constexpr (kSubgroups == 2) {
      for (int i = kVectors / 2; i < kVectors; ++i) last += SumLanes<int32_t>(q[i]);
      blocks->start[1] = D::Start(last, Reader::kOffset);
    }
    blocks->start[0] = D::Start(sum - last, Reader::kOffset);
    blocks->scale = finite ? peak * (1.0f / 127) : __builtin_nanf("");
    blocks->total = blocks->scale * static_cast<float>(sum);
  }

  static void Quantize(const Matmul& job, Range rows, void* scratch) {
    const int64_t inputs = job.layer.inputs;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t first = row - row % kTileRows, height = Min(kTileRows, job.rows - first);
      Block* blocks = TileBlocks(job, first) + (row - first);
      const float* values = InputRow(job, row, static_cast<float*>(scratch));
      ForSpans(job.layer.groups, [&](int64_t group, auto span) JA_INLINE_LAMBDA {
        const int64_t at = group * kGroup;
        const float* x = values + Min(at, inputs);
        float padded[kSpanInputs];
        if (at + kSpanInputs > inputs) {
          for (int i = 0; i < kSpanInputs; ++i) padded[i] = at + i < inputs ? x[i] : 0.0f;
          x = padded;
        }
        QuantizeSpan<span.value>(x, blocks + group * height, height);
      });
    }
  }

  // The micro-kernel: adds one span's product onto a tile of float sums. `Source` gives the span's weights.
  template <int kRows, int kVectors, int kGroups, int kSumStep, class Source>
  static JA_INLINE void AddSpan(const Source& source, const Block* x, float* sums) {
    JA_UNROLL for (int subgroup = 0; subgroup < kSubgroups; ++subgroup) {
      AddSubgroup<kRows, kVectors, kGroups, kSumStep>(source, x, sums, subgroup);
    }
  }

  template <int kRows, int kVectors, int kGroups, int kSumStep, class Source>
  static JA_INLINE void AddSubgroup(const Source& source, const Block* x, float* sums, int subgroup) {
    constexpr int kSubgroupQuads = kGroups * kQuads / kSubgroups;
    Ints dots[kRows][kVectors];
    JA_UNROLL for (int m = 0; m < kRows; ++m) {
      JA_UNROLL for (int n = 0; n < kVectors; ++n) dots[m][n] = Reader::kOffset ? Splat(x[m].start[subgroup]) : Ints{};
    }
    JA_UNROLL for (int i = 0; i < kSubgroupQuads; ++i) {
      const int quad = subgroup * kSubgroupQuads + i;
      Weights w[kVectors];
      JA_UNROLL for (int n = 0; n < kVectors; ++n) w[n] = source.Quad(quad, n);
      JA_UNROLL for (int m = 0; m < kRows; ++m) {
        const Block& block = x[quad / kQuads * kRows + m];
        JA_UNROLL for (int n = 0; n < kVectors; ++n) dots[m][n] = D::Add(dots[m][n], w[n], block.q, quad % kQuads);
      }
    }
    Floats scale[kVectors], minimum[kVectors];
    JA_UNROLL for (int n = 0; n < kVectors; ++n) {
      scale[n] = source.Scale(n, subgroup);
      minimum[n] = source.Minimum(n);
    }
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

  struct PackedSpan {
    const Reader& reader;
    int64_t group;
    int column;
    JA_INLINE Weights Quad(int quad, int n) const { return D::Prepare(reader.Codes(group, quad, column + n * kLanes)); }
    JA_INLINE Floats Scale(int n, int subgroup) const { return reader.Scale(group, column + n * kLanes, subgroup); }
    JA_INLINE Floats Minimum(int n) const { return reader.Minimum(group, column + n * kLanes); }
  };

  struct UnpackedSpan {
    Weights quads[kSpan * kQuads][kTileVectors];
    Floats scale[kSubgroups][kTileVectors], minimum[kTileVectors];
    JA_INLINE Weights Quad(int quad, int n) const { return quads[quad][n]; }
    JA_INLINE Floats Scale(int n, int subgroup) const { return Reader::kHasScale ? scale[subgroup][n] : Splat(1.0f); }
    JA_INLINE Floats Minimum(int n) const { return Reader::kHasMinimum ? minimum[n] : Floats{}; }
  };

  // Few rows wait for memory, so the panel is read once, in order, and unpacked in registers for each tile.
  static constexpr int kStreamedRows = 32;
  static constexpr int kGroupsAhead = CeilDiv(12288, Reader::kBits * kPanel * 4);
  static constexpr int kGroupsAheadInL1 = CeilDiv(6144, Reader::kBits * kPanel * 4);

  template <int kGroups, int kColumns>
  static JA_INLINE void PrefetchStream(const Reader& reader, int64_t group, int column, bool to_l1) {
    group += to_l1 ? kGroupsAheadInL1 : kGroupsAhead;
    if (reader.columns < kPanel) return reader.template PrefetchColumns<kGroups, kColumns>(group, column, to_l1);
    reader.template Prefetch<kGroups * kColumns>(group, kGroups * column, to_l1);
  }

  template <int kRows, int kGroups>
  static JA_INLINE void StreamSpan(const Reader& reader, int64_t group, const Block* x, float* sums, bool prefetch) {
    constexpr int kVectors = kRows > 1 ? kTileVectors : Reader::kBits == 8 && kLanes == 16 ? 8 : 4;
    for (int column = 0; column < reader.columns; column += kVectors * kLanes) {
      if (prefetch && kStreamsToL1) {
        PrefetchStream<kGroups, kVectors * kLanes>(reader, group, column, true);
      } else if (prefetch) {
        PrefetchStream<kGroups, kVectors * kLanes>(reader, group, column, false);
      }
      AddSpan<kRows, kVectors, kGroups, kPanel>(PackedSpan{reader, group, column}, x + group * kRows, sums + column);
    }
  }

  static void Stream(const Matmul& job, int64_t panel, Range rows, float* sums) {
    Reader reader(job.layer, panel);
    const int64_t count = rows.end - rows.begin;
    Zero(sums, count * kPanel);
    ForSpans(job.layer.groups, [&](int64_t group, auto span) JA_INLINE_LAMBDA {
      reader.Enter(group);
      for (int64_t row = 0; row < count; row += kTileRows) {
        WithCount<kTileRows>(count - row, [&](auto height) JA_INLINE_LAMBDA {
          const Block* x = TileBlocks(job, rows.begin + row);
          StreamSpan<height.value, decltype(span)::value>(reader, group, x, sums + row * kPanel, row == 0);
        });
      }
    });
    WriteOut(job, reader, panel, rows, sums, kPanel, kStrip);
  }

  // Many rows wait for arithmetic, so a chunk is unpacked once, and each strip of it stays in the L1 cache while
  // all the rows pass.
  static constexpr int kChunkGroups = 16, kStrips = kPanel / kStrip;
  struct Scratch {
    UnpackedSpan chunk[kStrips][kChunkGroups / kSpan];
    float sums[kMaxTaskRows * kPanel];  // [strip, row, kStrip]
  };
  static_assert(sizeof(Scratch) <= kMatmulScratchBytes && kMaxTaskRows % kTileRows == 0);

  static void Unpack(Reader& reader, int64_t first, int64_t groups, Scratch& scratch) {
    ForSpans(groups, [&](int64_t group, auto span) JA_INLINE_LAMBDA {
      reader.Enter(first + group);
      for (int column = 0; column < reader.columns; column += kStrip) {
        reader.template Prefetch<span.value * kStrip>(first + group + kGroupsAhead, span.value * column);
        const PackedSpan from{reader, first + group, column};
        UnpackedSpan& to = scratch.chunk[column / kStrip][group / kSpan];
        JA_UNROLL for (int n = 0; n < kTileVectors; ++n) {
          JA_UNROLL for (int quad = 0; quad < span.value * kQuads; ++quad) to.quads[quad][n] = from.Quad(quad, n);
          JA_UNROLL for (int subgroup = 0; subgroup < kSubgroups * Reader::kHasScale; ++subgroup) {
            to.scale[subgroup][n] = from.Scale(n, subgroup);
          }
          if constexpr (Reader::kHasMinimum) to.minimum[n] = from.Minimum(n);
        }
      }
    });
  }

  template <int kRows>
  static __attribute__((noinline)) void AddChunk(const UnpackedSpan* w, const Block* x, int64_t groups, float* sums) {
    ForSpans(groups, [&](int64_t group, auto span) JA_INLINE_LAMBDA {
      asm("" : "+r"(sums));  // or GCC keeps a second copy of the sums on the stack
      AddSpan<kRows, kTileVectors, span.value, kStrip>(*w++, x + group * kRows, sums);
    });
  }

  static void Blocked(const Matmul& job, int64_t panel, Range rows, Scratch& scratch) {
    Reader reader(job.layer, panel);
    const int64_t count = rows.end - rows.begin;
    Zero(scratch.sums, count * kPanel);
    for (int64_t first = 0; first < job.layer.groups; first += kChunkGroups) {
      const int64_t groups = Min(kChunkGroups, job.layer.groups - first);
      Unpack(reader, first, groups, scratch);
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
