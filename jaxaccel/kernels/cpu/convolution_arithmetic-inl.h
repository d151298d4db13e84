// The ways to multiply a convolution's activations by its weights: in floats, in bytes, and exactly in integers.

// An arithmetic has the type of an `Activation` in the padded image, which for integers is a code less `Shift(zero)`.
// `Add` adds the products of an entry's inputs, which fill a lane, to a tile of `kRows` pixels.
struct FloatArithmetic {
  using Activation = float;
  using Sum = Floats;
  static constexpr int kRows = 6;  // of 16 or 32 registers: 6x2 or 6x4 sums, a row of weights, and an activation
  static constexpr bool kSaturates = false;
  static JA_INLINE Sum Add(Sum sum, Ints x, Ints w) { return sum + (Floats)x * (Floats)w; }
};

#ifdef JA_QUAD_PRODUCTS
struct ByteArithmetic {
  using Activation = uint8_t;
  using Sum = Ints;
  static constexpr int kRows = 6;
  static constexpr bool kSaturates = false;
  static JA_INLINE Sum Add(Sum sum, Ints x, Ints w) { return AddQuadProducts(sum, x, w); }
  static JA_INLINE int32_t Shift(int32_t) { return kQuadShift; }
};
using ExactArithmetic = ByteArithmetic;
#else
struct ExactArithmetic {
  using Activation = int16_t;
  using Sum = Ints;
  static constexpr int kRows = 6;
  static constexpr bool kSaturates = false;
  static JA_INLINE int32_t Shift(int32_t zero) { return zero; }
  static JA_INLINE Sum Add(Sum sum, Ints x, Ints w) {
#ifdef JA_PAIR_PRODUCTS
    return AddPairProducts(sum, x, w);
#else
    return sum + Dot<8>::AddHalves((Dot<8>::Pairs)x * (Dot<8>::Pairs)w);
#endif
  }
};
#endif

#ifdef JA_SATURATING_BYTES
// x86 without VNNI has a byte instruction that is a quarter faster, and exact unless the two activations of a pair sum
// to more than 256. After a ReLU few do, and what they have over that is spilled, and added apart.
struct ByteArithmetic {
  using Activation = uint8_t;
  using Sum = Ints;
  static constexpr int kRows = kLanes == 8 ? 5 : 6;  // It needs a register of ones too.
  static constexpr bool kSaturates = true;
  static JA_INLINE Sum Add(Sum sum, Ints x, Ints w) {
    return Pinned(sum + Dot<6>::Widened(MultiplyBytes((Words)x, w)));
  }
  static JA_INLINE int32_t Shift(int32_t) { return 0; }

  static JA_INLINE bool HasAnyByte(const uint8_t* vector) { return HasAny(Load<Ints>(vector)); }

  // Moves what the pairs of a row have over 256 to `excess`, which is written only for the pixels that it marks.
  // Returns how many pairs that were.
  static JA_INLINE int64_t Spill(uint8_t* codes, int64_t pixels, int64_t channels, uint8_t* excess, bool* is_marked) {
    __builtin_memset(is_marked, 0, pixels);
    const int64_t count = pixels * channels;
    int64_t spilled = 0;
    for (int64_t first = 0; first < count; first += sizeof(Words)) {
      const int64_t end = Min(first + sizeof(Words), count);
      const auto sums = [&] { return (Shorts)MultiplyBytes(Load<Words>(codes + first), Splat(0x01010101)); };
      if (end - first == sizeof(Words) && !HasAny((Ints)(sums() > 256))) continue;
      for (int64_t i = first; i < end; i += 2) {
        if (codes[i] + codes[i + 1] <= 256) continue;
        const int64_t pixel = i / channels;
        if (!is_marked[pixel]) __builtin_memset(excess + pixel * channels, 0, channels);
        is_marked[pixel] = true;
        excess[i] = static_cast<uint8_t>(codes[i] + codes[i + 1] - 256);
        codes[i] -= excess[i];
        ++spilled;
      }
    }
    return spilled;
  }
};
#elif !defined(JA_QUAD_PRODUCTS)
using ByteArithmetic = ExactArithmetic;
#endif
