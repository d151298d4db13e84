// One panel of a packed filter, in the forms that the convolutions take.

template <int kFormat>
struct FilterPanel {
  // Writes the factor of each of the panel's columns that its codes and groups' scales leave out.
  static void Gains(const Layer& layer, int64_t panel, float* gains) {
    const PanelReader<kFormat> reader(layer, panel);
    for (int column = 0; column < kPanel; column += kLanes) Store(gains + column, reader.Gain(column));
  }

  // Calls `f(first input, values)` for each group, as `Expand` writes it.
  template <class F>
  static JA_INLINE void ForGroups(const Layer& layer, int64_t panel, F f) {
    PanelReader<kFormat> reader(layer, panel);
    alignas(64) float values[kGroup * kBlockStep];
    for (int64_t first = 0; first < layer.inputs; first += kGroup) {
      Expand(reader, first / kGroup, values);
      f(first, Min(kGroup, layer.inputs - first), reader.columns, values);
    }
  }

  // Writes rows of floats that lie `step` apart, without the gains.
  static void ToFloats(const Layer& layer, int64_t panel, float* to, int64_t step) {
    ForGroups(layer, panel, [&](int64_t first, int64_t count, int columns, const float* values) {
      for (int64_t i = 0; i < count; ++i) {
        __builtin_memcpy(to + (first + i) * step, values + i * kBlockStep, columns * sizeof(float));
      }
    });
  }

  // Rounds the panel to the codes of int8_channel, since a scale that changes along the inputs would keep the sums
  // from being integers. Their scales go into the gains.
  static void ToCodes(const Layer& layer, int64_t panel, uint32_t* to, float* gains) {
    constexpr int kVectors = kPanel / kLanes;
    Ints peaks[kVectors] = {};
    ForGroups(layer, panel, [&](int64_t, int64_t count, int columns, const float* values) {
      for (int n = 0; n * kLanes < columns; ++n) {
        for (int64_t i = 0; i < count; ++i) {
          peaks[n] = Larger(peaks[n], Load<Ints>(values + i * kBlockStep + n * kLanes) & 0x7FFFFFFF);
        }
      }
    });
    Floats inverses[kVectors];
    for (int n = 0; n < kVectors; ++n) {
      inverses[n] = (Floats)peaks[n] > 0x1p-119f ? 127 / (Floats)peaks[n] : Floats{};
      Store(gains + n * kLanes, Load<Floats>(gains + n * kLanes) * ((Floats)peaks[n] / 127));
    }
    ForGroups(layer, panel, [&](int64_t first, int64_t count, int columns, const float* values) {
      for (int64_t quad = 0; quad * 4 < count; ++quad) {
        for (int n = 0; n * kLanes < columns; ++n) {
          Words word{};
          JA_UNROLL for (int byte = 0; byte < 4; ++byte) {
            const Floats value = Load<Floats>(values + (quad * 4 + byte) * kBlockStep + n * kLanes);
            word |= ((Words)(value * inverses[n] + (kRounder + 128)) & 255) << 8 * byte;
          }
          Store(to + (first / 4 + quad) * kPanel + n * kLanes, word);
        }
      }
    });
  }
};
