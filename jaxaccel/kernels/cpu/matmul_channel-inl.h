// 8-bit weights with a scale per column, times activations that are rounded to int8 with a scale per row. No scale
// changes along the inputs, so the sums stay integers, and the weights are read where they lie.

// The localities of `__builtin_prefetch`. The L2 cache can wait for many more lines than the L1.
enum CacheLevel { kL2 = 2, kL1 = 3 };

// Fetches two lines. The address is an integer because it may lie past the array, which a prefetch ignores.
template <CacheLevel kLevel>
JA_INLINE void PrefetchPair(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLevel);
  __builtin_prefetch(reinterpret_cast<const void*>(address + 64), 0, kLevel);
}

// Prefetches some rows of a panel, a little with each of `steps` calls. Asked for at once, they would hold up the
// loads that the arithmetic is waiting for.
template <CacheLevel kLevel>
class RowPrefetcher {
 public:
  RowPrefetcher(uintptr_t first, int64_t row_bytes, int64_t rows, int64_t steps)
      : first_(first), row_bytes_(row_bytes), pairs_(rows * kRowPairs), pairs_per_step_(CeilDiv(pairs_, steps)) {}

  JA_INLINE void Step() {
    for (const uint64_t end = Min(next_ + pairs_per_step_, pairs_); next_ < end; ++next_) {
      PrefetchPair<kLevel>(first_ + next_ / kRowPairs * row_bytes_ + next_ % kRowPairs * 128);
    }
  }

 private:
  static constexpr int kRowPairs = kPanel * 4 / 128;
  uint64_t first_, row_bytes_, pairs_, pairs_per_step_, next_ = 0;
};

// Under one scale for a row, few pairs of activations are large. So x86 without VNNI uses its byte instruction, which
// is a third faster than the one for 16 bits. Half of each quad that could saturate it is spilled, and added apart.
#ifdef JA_SATURATING_BYTES
constexpr bool kSpills = true;
#else
constexpr bool kSpills = false;
JA_INLINE uint32_t SaturatingQuads(const void*) { return 0; }
#endif

template <int kFormat>
struct ChannelMatmul {
  using Reader = PanelReader<kFormat>;
  using D = Dot<kSpills ? 6 : 8>;
  using Weights = typename D::Weights;

  // With AVX-512 VNNI, of 32 registers: 6x4 sums, 4 of weights and one of activations.
  static constexpr bool kTall = kLanes == 16 && sizeof(Weights) == sizeof(Words);
  static constexpr int kMaxRows = kTall ? 6 : kTileRows;

  // A run of this many groups is summed in int32, and the runs in float32. A panel's run fits the L2 cache.
  static constexpr int64_t kRunGroups = 128;
  static_assert(kRunGroups * kGroup * 255 * 127 <= INT32_MAX / 2);

  // Few rows wait for memory, so they all pass over a chunk of a run, in the L1 cache, before the next is read.
  static constexpr int64_t kChunkGroups = 4, kStreamedRows = 32;
  static constexpr int64_t kGroupWords = kQuads * kPanel, kPanelBytes = kPanel * 4;

  // One group of one row. A row's groups lie together.
  struct Block {
    typename D::Activation q[kGroup];
    int32_t start;  // the first group of a run holds these two for all of it
    float scale;
  };

  // A quad's second and fourth activation in their own bytes, and its number within the run in the other two. Those of
  // a run lie together, after all the blocks.
  using Spill = uint32_t;
  static constexpr Spill kSpilledBytes = 0xFF00FF00, kNoMoreSpills = ~Spill{0};
  static constexpr int kGroupSpills = kSpills ? kQuads + 1 : 0;
  static constexpr size_t kBlockBytes = sizeof(Block) + kGroupSpills * sizeof(Spill);

  static JA_INLINE Spill* RowSpills(const Matmul& job, int64_t row) {
    return reinterpret_cast<Spill*>(RowBlocks(job, job.rows)) + row * job.layer.groups * kGroupSpills;
  }

  static JA_INLINE void SpillRun(Block* blocks, Range run, Spill* spills) {
    for (int64_t group = run.begin; group < run.end; ++group) {
      for (uint32_t quads = SaturatingQuads(blocks[group].q); quads; quads &= quads - 1) {
        const int quad = __builtin_ctz(quads);
        const uint32_t number = (group - run.begin) * kQuads + quad, bytes = Load<uint32_t>(blocks[group].q + 4 * quad);
        *spills++ = (bytes & kSpilledBytes) | (number & 0xFF) | number >> 8 << 16;
        Store(blocks[group].q + 4 * quad, bytes & ~kSpilledBytes);
      }
    }
    *spills = kNoMoreSpills;
  }

  // Adds one row's spills to its sums of a whole panel. `codes` are those of the run.
  static JA_INLINE void AddSpills(const Spill* first, const uint32_t* codes, int32_t* partial) {
    constexpr int kVectors = 8;
    for (int column = 0; *first != kNoMoreSpills && column < kPanel; column += kVectors * kLanes) {
      Ints dots[kVectors];
      JA_UNROLL for (int n = 0; n < kVectors; ++n) dots[n] = Load<Ints>(partial + column + n * kLanes);
      for (const Spill* spill = first; *spill != kNoMoreSpills; ++spill) {
        const uint32_t bytes = *spill & kSpilledBytes;
        const auto* x = reinterpret_cast<const typename D::Activation*>(&bytes);
        const uint32_t* w = codes + ((*spill & 0xFF) | (*spill >> 8 & 0xFF00)) * kPanel + column;
        JA_UNROLL for (int n = 0; n < kVectors; ++n) {
          dots[n] = D::Add(dots[n], D::Prepare(Load<Words>(w + n * kLanes)), x, 0);
        }
      }
      JA_UNROLL for (int n = 0; n < kVectors; ++n) Store(partial + column + n * kLanes, dots[n]);
    }
  }

  static JA_INLINE Block* RowBlocks(const Matmul& job, int64_t row) {
    return static_cast<Block*>(job.blocks) + row * job.layer.groups;
  }

  static JA_INLINE void QuantizeRow(const float* x, int64_t inputs, int64_t groups, Block* blocks, uintptr_t next_row) {
    constexpr int kVectors = kGroup / kLanes;
    const int64_t whole = inputs / kGroup;
    float padded[kGroup] = {};
    if (whole < groups) __builtin_memcpy(padded, x + whole * kGroup, inputs % kGroup * sizeof(float));
    const auto for_groups = [&](Range some, auto f) JA_INLINE_LAMBDA {
      for (int64_t group = some.begin; group < Min(some.end, whole); ++group) f(group, x + group * kGroup);
      if (some.end > whole) f(whole, padded);
    };
    // As integers, magnitudes keep their order and NaN is the largest.
    Ints peaks[2] = {};
    for_groups({0, groups}, [&](int64_t, const float* values) JA_INLINE_LAMBDA {
      JA_UNROLL for (int i = 0; i < kVectors; ++i) {
        peaks[i % 2] = Larger(peaks[i % 2], Load<Ints>(values + i * kLanes) & 0x7FFFFFFF);
      }
    });
    const int32_t peak_bits = MaxLane<int32_t>(Larger(peaks[0], peaks[1]));
    const float peak = Load<float>(&peak_bits);
    const bool finite = peak_bits < 0x7F800000;
    const float scale = finite ? peak * (1.0f / 127) : __builtin_nanf("");
    if (!finite || peak <= 0x1p-119f) {  // below that, the scale would be subnormal
      for (int64_t group = 0; group < groups; ++group) blocks[group] = {{}, 0, scale};
      return;
    }
    const float inverse = 127.0f / peak;
    for (int64_t first = 0; first < groups; first += kRunGroups) {
      Ints sums{};
      const Range run{first, Min(first + kRunGroups, groups)};
      for_groups(run, [&](int64_t group, const float* values) JA_INLINE_LAMBDA {
        PrefetchPair<kL1>(next_row + group * kGroup * sizeof(float));
        Ints q[kVectors];
        JA_UNROLL for (int i = 0; i < kVectors; ++i) {
          q[i] = RoundToInts(Load<Floats>(values + i * kLanes) * inverse);
          sums += q[i];
        }
        D::StoreActivations(q, blocks[group].q);
      });
      blocks[first].start = D::Start(SumLanes<int32_t>(sums), Reader::kOffset);
      blocks[first].scale = scale;
    }
  }

  static void Quantize(const Matmul& job, Range rows, void* scratch) {
    const int64_t inputs = job.layer.inputs, groups = job.layer.groups;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* values = InputRow(job, row, static_cast<float*>(scratch));
      const uintptr_t next_row = reinterpret_cast<uintptr_t>(values + inputs);
      QuantizeRow(values, inputs, groups, RowBlocks(job, row), next_row);
      for (int64_t first = 0; kSpills && first < groups; first += kRunGroups) {
        const Range run{first, Min(first + kRunGroups, groups)};
        SpillRun(RowBlocks(job, row), run, RowSpills(job, row) + first * kGroupSpills);
      }
    }
  }

  // What the tiles of one chunk share.
  struct Chunk {
    Range groups;
    int64_t row_groups;  // all the groups of a row
    RowPrefetcher<kL2> next_weights;
    RowPrefetcher<kL1> next_outputs;
  };

  // The micro-kernel. Sums wait in `partial` between the chunks of a run, and are scaled onto `sums` at its end.
  template <int kRows>
  static __attribute__((noinline)) void AddTile(Chunk& chunk, const uint32_t* codes, const Block* first_row,
                                                int32_t* partial, float* sums) {
    const Range groups = chunk.groups;
    const int64_t step = chunk.row_groups;
    const Block* run = first_row + groups.begin / kRunGroups * kRunGroups;
    const Block* x = first_row + groups.begin;
    Ints dots[kRows][kTileVectors];
    JA_UNROLL for (int m = 0; m < kRows; ++m) {
      JA_UNROLL for (int n = 0; n < kTileVectors; ++n) {
        dots[m][n] = x == run && !kSpills ? Splat(run[m * step].start) : Load<Ints>(partial + m * kPanel + n * kLanes);
      }
    }
    do {
      chunk.next_weights.Step();
      chunk.next_outputs.Step();
      JA_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        Weights w[kTileVectors];
        JA_UNROLL for (int n = 0; n < kTileVectors; ++n) {
          w[n] = D::Prepare(Load<Words>(codes + quad * kPanel + n * kLanes));
        }
        JA_UNROLL for (int m = 0; m < kRows; ++m) {
          JA_UNROLL for (int n = 0; n < kTileVectors; ++n) dots[m][n] = D::Add(dots[m][n], w[n], x[m * step].q, quad);
        }
      }
      codes += kGroupWords;
    } while (++x < first_row + groups.end);
    const auto for_each_sum = [&](auto f) JA_INLINE_LAMBDA {
      JA_UNROLL for (int m = 0; m < kRows; ++m) {
        const float scale = run[m * step].scale;
        JA_UNROLL for (int n = 0; n < kTileVectors; ++n) f(m * kPanel + n * kLanes, dots[m][n], scale);
      }
    };
    if (groups.end < step && groups.end % kRunGroups != 0) {
      for_each_sum([&](int at, Ints dot, float) JA_INLINE_LAMBDA { Store(partial + at, dot); });
    } else if (run == first_row) {
      for_each_sum([&](int at, Ints dot, float scale) JA_INLINE_LAMBDA {
        Store(sums + at, ToFloats(D::Finish(dot)) * scale);
      });
    } else {
      for_each_sum([&](int at, Ints dot, float scale) JA_INLINE_LAMBDA {
        Store(sums + at, Load<Floats>(sums + at) + ToFloats(D::Finish(dot)) * scale);
      });
    }
  }

  // A panel's gains for `WriteOut`, unpacked once and not for each row.
  struct Gains {
    explicit Gains(const Reader& reader) : columns(reader.columns) {
      for (int column = 0; column < kPanel; column += kLanes) Store(values + column, reader.Gain(column));
    }
    JA_INLINE Floats Gain(int column) const { return Load<Floats>(values + column); }

    const int columns;
    alignas(64) float values[kPanel];
  };

  struct Scratch {
    int32_t partial[kMaxTaskRows * kPanel];
    float sums[kMaxTaskRows * kPanel];
  };
  static_assert(sizeof(Scratch) <= kMatmulScratchBytes);

  // Starts a tile's sums at the first chunk of a run. Spills are added at the last, when its weights are in the cache.
  static JA_INLINE void PrepareTile(const Matmul& job, int64_t panel, Range chunk, Range tile, int32_t* partial) {
    const int64_t run = chunk.begin / kRunGroups * kRunGroups, groups = job.layer.groups;
    for (int64_t row = tile.begin; row < tile.end; ++row, partial += kPanel) {
      for (int column = 0; chunk.begin == run && column < kPanel; column += kLanes) {
        Store(partial + column, Splat(RowBlocks(job, row)[run].start));
      }
      if (chunk.end < Min(run + kRunGroups, groups)) continue;
      const uint32_t* codes = job.layer.codes + (panel * groups + run) * kGroupWords;
      AddSpills(RowSpills(job, row) + run * kGroupSpills, codes, partial);
    }
  }

  // The last tiles share what is missing, since one of very few rows would wait for its weights.
  static JA_INLINE int64_t TileHeight(int64_t rows_left) { return CeilDiv(rows_left, CeilDiv(rows_left, kMaxRows)); }

  static void MultiplyPanel(const Matmul& job, int64_t panel, Range rows, void* memory) {
    Scratch& scratch = *static_cast<Scratch*>(memory);
    const Gains gains{Reader(job.layer, panel)};
    const int64_t count = rows.end - rows.begin, groups = job.layer.groups;
    if (groups == 0) {
      Zero(scratch.sums, count * kPanel);
      return WriteOut(job, gains, panel, rows, scratch.sums, kPanel, kStrip);
    }
    const int64_t chunk_groups = count <= kStreamedRows ? kChunkGroups : kTall ? kRunGroups : 4 * kChunkGroups;
    const int64_t out_bytes = job.layer.outputs * sizeof(float);
    const uintptr_t out = reinterpret_cast<uintptr_t>(job.out + panel * kPanel);
    for (int64_t first = 0; first < groups; first += chunk_groups) {
      const int64_t size = Min(chunk_groups, groups - first), tile_steps = size * CeilDiv(gains.columns, kStrip);
      const bool is_last = first + size == groups;
      const uint32_t* codes = job.layer.codes + (panel * groups + first) * kGroupWords;
      // After a panel's last chunk comes the next panel, which is most often this thread's next task.
      const uintptr_t next = reinterpret_cast<uintptr_t>(codes) + Max(size, 2 * kChunkGroups) * kGroupWords * 4;
      const RowPrefetcher<kL2> weights(next, kPanelBytes, size * kQuads, CeilDiv(count, kMaxRows) * tile_steps);
      Chunk chunk{{first, first + size}, groups, weights, {0, 0, 0, 1}};
      for (Range tile{rows.begin, rows.begin}; tile.end < rows.end;) {
        tile = {tile.end, tile.end + TileHeight(rows.end - tile.end)};
        const int64_t at = (tile.begin - rows.begin) * kPanel;
        // With a single run, every tile can use the same few lines.
        float* sums = scratch.sums + (groups > kRunGroups ? at : 0);
        if (is_last) {
          chunk.next_outputs = {out + tile.end * out_bytes, out_bytes, tile.end - tile.begin, tile_steps};
        }
        if constexpr (kSpills) PrepareTile(job, panel, chunk.groups, tile, scratch.partial + at);
        WithCount<kMaxRows>(tile.end - tile.begin, [&](auto height) JA_INLINE_LAMBDA {
          for (int column = 0; column < gains.columns; column += kStrip) {
            AddTile<height.value>(chunk, codes + column, RowBlocks(job, tile.begin), scratch.partial + at + column,
                                  sums + column);
          }
        });
        if (is_last) WriteOut(job, gains, panel, tile, sums, kPanel, kStrip);
      }
    }
  }
};
