// Packed weights times float activations, forward and transposed. Only a small block is ever expanded.

// Rows of an expanded block are a little longer than its data, so that a strip spreads over the cache's sets.
constexpr int kBlockInputs = kTransposedGroups * kGroup, kBlockStep = kPanel + 16, kTransposedStep = kBlockInputs + 16;

// Writes one group as [kGroup, kBlockStep] floats, without the gain.
template <class Reader>
__attribute__((noinline)) void Expand(Reader& reader, int64_t group, float* to) {
  reader.Enter(group);
  for (int column = 0; column < reader.columns; column += kLanes) {
    reader.template Prefetch<kLanes>(group + (Reader::kBits > 8 ? 1 : 2), column);
    if constexpr (Reader::kElement != Element::kCode) {
      JA_UNROLL for (int i = 0; i < kGroup; ++i) Store(to + i * kBlockStep + column, reader.Value(group, i, column));
    } else {
      const Floats minimum = reader.Minimum(group, column);
      JA_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        const Floats scale = reader.Scale(group, column, quad * Reader::kSubgroups / kQuads);
        const Words codes = reader.Codes(group, quad, column);
        JA_UNROLL for (int byte = 0; byte < 4; ++byte) {
          const Floats value = ToFloats((Ints)(codes >> 8 * byte & 255) - Reader::kOffset) * scale;
          Store(to + (quad * 4 + byte) * kBlockStep + column, Reader::kHasMinimum ? value - minimum : value);
        }
      }
    }
  }
}

template <int kFormat>
void MultiplyFloatPanel(const Matmul& job, int64_t panel, Range rows, void* scratch) {
  static_assert((kBlockInputs * kBlockStep + kMaxTaskRows * kPanel) * sizeof(float) <= kMatmulScratchBytes);
  float* block = static_cast<float*>(scratch);
  float* sums = block + kBlockInputs * kBlockStep;
  PanelReader<kFormat> reader(job.layer, panel);
  const int64_t count = rows.end - rows.begin, inputs = job.layer.inputs;
  // With few rows each value is used too little to pay for leaving the L1 cache.
  const int64_t step = count <= 16 ? kGroup : kBlockInputs;
  Zero(sums, count * kPanel);
  for (int64_t first = 0; first < inputs; first += step) {
    const int64_t depth = Min(step, inputs - first);
    for (int64_t at = 0; at < depth; at += kGroup) Expand(reader, (first + at) / kGroup, block + at * kBlockStep);
    Gemm({job.x + rows.begin * inputs + first, inputs, 1}, block, kBlockStep, sums, kPanel, count, depth,
         reader.columns);
  }
  WriteOut(job, reader, panel, rows, sums, kPanel, kStrip);
}

// The columns `part * kBlockInputs` onward of x times the transposed weight.
template <int kFormat>
void MultiplyTransposed(const Matmul& job, int64_t part, Range rows, void* scratch) {
  constexpr int kGroupFloats = kGroup * kBlockStep, kBlockFloats = kPanel * kTransposedStep;
  static_assert((kGroupFloats + kBlockFloats + kMaxTaskRows * kBlockInputs) * sizeof(float) <= kMatmulScratchBytes);
  float* group = static_cast<float*>(scratch);
  float* block = group + kGroupFloats;
  float* sums = block + kBlockFloats;
  const Layer& layer = job.layer;
  const int64_t count = rows.end - rows.begin, first = part * kBlockInputs;
  const int64_t width = Min(kBlockInputs, layer.inputs - first);
  Zero(sums, count * kBlockInputs);
  for (int64_t panel = 0; panel < layer.panels; ++panel) {
    PanelReader<kFormat> reader(layer, panel);
    float gains[kPanel];
    for (int column = 0; column < kPanel; column += kLanes) Store(gains + column, reader.Gain(column));
    for (int64_t at = 0; at < width; at += kGroup) {
      Expand(reader, (first + at) / kGroup, group);
      for (int column = 0; column < reader.columns; ++column) {
        float* to = block + column * kTransposedStep + at;
        for (int i = 0; i < kGroup; ++i) to[i] = group[i * kBlockStep + column] * gains[column];
      }
    }
    Gemm({job.x + rows.begin * layer.outputs + panel * kPanel, layer.outputs, 1}, block, kTransposedStep, sums,
         kBlockInputs, count, reader.columns, width);
  }
  for (int64_t row = 0; row < count; ++row) {
    __builtin_memcpy(job.out + (rows.begin + row) * layer.inputs + first, sums + row * kBlockInputs,
                     width * sizeof(float));
  }
}
