// The block Hadamard transform of a rotated weight's inputs, as `formats/hadamard.py` defines it.

constexpr int kHadamardBlock = 64;

// What each input is first multiplied by: its sign, over the square root of the block's size.
struct HadamardGains {
  alignas(64) float values[kHadamardBlock] = {};
  constexpr HadamardGains() {
    for (int i = 0; i < kHadamardBlock; ++i) values[i] = __builtin_popcount(i >> 3 & i) % 2 ? -0.125f : 0.125f;
  }
};

// The butterflies within a vector, between lanes that are `kDistance` or more apart.
template <int kDistance, int... kLane>
JA_INLINE Floats MixLanes(Floats x, std::integer_sequence<int, kLane...> each) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
#ifdef __clang__
    const Floats partners = __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
#else
    const Floats partners = __builtin_shuffle(x, Ints{(kLane ^ kDistance)...});
#endif
    return MixLanes<2 * kDistance>(partners + x * Floats{(kLane & kDistance ? -1.0f : 1.0f)...}, each);
  }
}

// `to` may be `from`.
inline void Rotate(const float* from, float* to, int64_t inputs) {
  static constexpr HadamardGains kGains;
  constexpr int kVectors = kHadamardBlock / kLanes, kRounds = __builtin_ctz(kVectors);
  int64_t at = 0;
  for (; at + kHadamardBlock <= inputs; at += kHadamardBlock) {
    Floats block[kVectors];
    JA_UNROLL for (int i = 0; i < kVectors; ++i) {
      const Floats x = Load<Floats>(from + at + i * kLanes) * Load<Floats>(kGains.values + i * kLanes);
      block[i] = MixLanes<1>(x, std::make_integer_sequence<int, kLanes>{});
    }
    JA_UNROLL for (int round = 0; round < kRounds; ++round) {
      JA_UNROLL for (int i = 0; i < kVectors; ++i) {
        if (i >> round & 1) continue;
        const Floats low = block[i], high = block[i | 1 << round];
        block[i] = low + high;
        block[i | 1 << round] = low - high;
      }
    }
    JA_UNROLL for (int i = 0; i < kVectors; ++i) Store(to + at + i * kLanes, block[i]);
  }
  for (; at < inputs; ++at) to[at] = from[at];
}
