// What is done to a whole row: RMS normalization, and gating.

// `out` may be `x`.
void RmsNorm(const float* x, const float* weight, float* out, int64_t size, float epsilon) {
  Floats squares{};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) squares += Load<Floats>(x + i) * Load<Floats>(x + i);
  float total = SumLanes<float>(squares);
  for (; i < size; ++i) total += x[i] * x[i];
  const float inverse = 1.0f / __builtin_sqrtf(total / static_cast<float>(size) + epsilon);
  for (i = 0; i < size; ++i) out[i] = x[i] * inverse * weight[i];
}

JA_INLINE Floats Gated(Gate gate, Floats g, Floats value) {
  if (gate == Gate::kSquaredRelu) return (g < 0 ? Floats{} : g * g) * value;
  const Floats small = Exp(g < 0 ? g : -g);
  return (g < 0 ? g * small : g) / (1.0f + small) * value;
}

// The row that a product takes: `x` itself, or `scratch`, which is written up to a whole vector.
const float* FusedInput(const Fusion& fusion, const float* x, int64_t size, float* scratch) {
  if (fusion.gate != Gate::kNone) {
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes) {
      Store(scratch + i, Gated(fusion.gate, Load<Floats>(x + i), Load<Floats>(x + size + i)));
    }
    Floats gates{}, values{};
    for (int lane = 0; i + lane < size; ++lane) gates[lane] = x[i + lane], values[lane] = x[size + i + lane];
    Store(scratch + i, Gated(fusion.gate, gates, values));
    x = scratch;
  }
  if (!fusion.norm) return x;
  RmsNorm(x, fusion.norm, scratch, size, fusion.epsilon);
  return scratch;
}
