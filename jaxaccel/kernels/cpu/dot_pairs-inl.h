// `Dot` for x86 without VNNI, whose instructions add pairs of products. The instruction set's file has defined:
//
//   MultiplyBytes, MultiplyShorts   unsigned times signed bytes in saturated 16-bit sums; 16-bit values in 32-bit sums
//   StoreBytes, StoreShorts         a group's activations; as 16-bit values, each four in the order 0, 2, 1, 3

typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));

// Keeps a chain of additions in its order. Regrouped, all its products are live at once and spill.
JA_INLINE Ints Pinned(Ints value) {
  asm("" : "+v"(value));
  return value;
}

#define JA_PAIR_PRODUCTS
JA_INLINE Ints AddPairProducts(Ints sum, Ints a, Ints b) { return Pinned(sum + MultiplyShorts((Words)a, b)); }

// Up to 4 bits: a whole group is summed in 16-bit halves, each at most 16 * 15 * 127, and widened once.
// Up to 6: each quad is widened.
template <int kBits>
struct Dot {
  static_assert(kBits <= 6);
  static constexpr bool kNarrow = kBits <= 4;
  using Activation = int8_t;
  using Weights = Words;

  static JA_INLINE void StoreActivations(const Ints* q, Activation* to) { StoreBytes(q, to); }
  // The low half takes the whole correction. It may wrap on the way, but ends within 8 * 32 * 127.
  static JA_INLINE int32_t Start(int32_t sum, int offset) { return (-offset * sum) & (kNarrow ? 0xFFFF : -1); }
  static JA_INLINE Weights Prepare(Words codes) { return codes; }
  static JA_INLINE Ints Add(Ints sum, Weights w, const Activation* x, int quad) {
    const Ints pairs = MultiplyBytes(w, Splat(Load<int32_t>(x + 4 * quad)));
    return Pinned(kNarrow ? (Ints)((Shorts)sum + (Shorts)pairs) : sum + Widened(pairs));
  }
  static JA_INLINE Ints Finish(Ints sum) { return kNarrow ? Widened(sum) : sum; }
  static JA_INLINE Ints Widened(Ints pairs) { return MultiplyShorts((Words)pairs, Splat(0x10001)); }
};

// With 8-bit weights the byte instruction saturates, unless the two activations of a pair sum to at most 128 in size.
// Returns a bit for each quad of a group in which a pair does not.
#define JA_SATURATING_BYTES
JA_INLINE uint32_t SaturatingQuads(const int8_t* group) {
  const __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), Load<__m256i>(group));
  const __m256i large = _mm256_cmpgt_epi16(_mm256_abs_epi16(sums), _mm256_set1_epi16(128));
  return ~_mm256_movemask_ps((__m256)_mm256_cmpeq_epi32(large, _mm256_setzero_si256())) & 0xFF;
}

JA_INLINE bool HasAny(Ints lanes) {
  __m256i any = Load<__m256i>(&lanes);
  if constexpr (kLanes == 16) any |= Load<__m256i>(reinterpret_cast<const char*>(&lanes) + sizeof(Ints) / 2);
  return !_mm256_testz_si256(any, any);
}

// Two 8-bit products would saturate the byte instruction, so both sides are widened to 16 bits first.
template <>
struct Dot<8> {
  using Activation = int16_t;
  struct Weights {
    Words even, odd;
  };

  static JA_INLINE void StoreActivations(const Ints* q, Activation* to) { StoreShorts(q, to); }
  static JA_INLINE int32_t Start(int32_t sum, int offset) { return -offset * sum; }
  static JA_INLINE Weights Prepare(Words codes) { return {codes & 0x00FF00FF, (Words)((Shorts)codes >> 8)}; }
  static JA_INLINE Ints Add(Ints sum, const Weights& w, const Activation* x, int quad) {
    sum = Pinned(sum + MultiplyShorts(w.even, Splat(Load<int32_t>(x + 4 * quad))));
    return Pinned(sum + MultiplyShorts(w.odd, Splat(Load<int32_t>(x + 4 * quad + 2))));
  }
  static JA_INLINE Ints Finish(Ints sum) { return sum; }
};
