// Moving between rows in memory and vectors that hold one column of `kLanes` rows.

// Within each span of lanes: those of one half of that span of `a` and of `b`, by turns.
template <int kHalf, int kSpan>
constexpr int InterleavedLane(int lane) {
  return lane / kSpan * kSpan + (kHalf * kSpan + lane % kSpan) / 2 + lane % 2 * kLanes;
}

// The even or the odd runs of four lanes of `a`, and then those of `b`.
template <int kHalf>
constexpr int AlternateLane(int lane) {
  return (lane / 4 * 2 + kHalf) * 4 + lane % 4;
}

// `kSource` gives each lane's place in `a` followed by `b`.
template <int (*kSource)(int), int... kLane>
JA_INLINE Floats Shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{kSource(kLane)...});
#endif
}

// Replaces each two vectors that lie kDistance apart by two shuffles of them.
template <int kDistance, int (*kFirst)(int), int (*kSecond)(int)>
JA_INLINE void ShufflePairs(Floats (&square)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kEach;
  JA_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & kDistance) continue;
    const Floats a = square[i], b = square[i + kDistance];
    square[i] = Shuffle<kFirst>(a, b, kEach);
    square[i + kDistance] = Shuffle<kSecond>(a, b, kEach);
  }
}

// Transposes each 4x4 block, and then the blocks. Every shuffle is then one cheap instruction.
JA_INLINE void TransposeSquare(Floats (&square)[kLanes]) {
  ShufflePairs<2, InterleavedLane<0, 4>, InterleavedLane<1, 4>>(square);
  ShufflePairs<1, InterleavedLane<0, 4>, InterleavedLane<1, 4>>(square);
  if constexpr (kLanes >= 8) ShufflePairs<4, AlternateLane<0>, AlternateLane<1>>(square);
  if constexpr (kLanes >= 16) ShufflePairs<8, AlternateLane<0>, AlternateLane<1>>(square);
  static_assert(kLanes <= 16);
}

// Lane i is the sum of the lanes of `vectors[i]`.
template <int kCount>
JA_INLINE Floats SumEach(const Floats (&vectors)[kCount]) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr std::make_integer_sequence<int, kLanes> kEach;
    Floats halved[kCount / 2];
    JA_UNROLL for (int i = 0; i < kCount / 2; ++i) {
      const Floats a = vectors[i], b = vectors[i + kCount / 2];
      halved[i] = Shuffle<InterleavedLane<0, kLanes>>(a, b, kEach) + Shuffle<InterleavedLane<1, kLanes>>(a, b, kEach);
    }
    return SumEach(halved);
  }
}

// Calls `take(column, vector)`, where lane i is `from[rows[i] + column * step]`. It prefetches what lies
// `ahead` of that.
template <class Take>
JA_INLINE void ReadColumns(const float* from, const int64_t* rows, int64_t step, int64_t columns, int64_t ahead,
                           Take take) {
  int64_t column = 0;
  for (; step == 1 && column + kLanes <= columns; column += kLanes) {
    Floats square[kLanes];
    JA_UNROLL for (int i = 0; i < kLanes; ++i) {
      __builtin_prefetch(from + rows[i] + column + ahead, 0, 2);
      square[i] = Load<Floats>(from + rows[i] + column);
    }
    TransposeSquare(square);
    JA_UNROLL for (int i = 0; i < kLanes; ++i) take(column + i, square[i]);
  }
  for (; column < columns; ++column) {
    float lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = from[rows[i] + column * step];
    take(column, Load<Floats>(lanes));
  }
}

// The reverse, of the vectors that `make(column)` returns.
template <class Make>
JA_INLINE void WriteColumns(float* to, const int64_t* rows, int64_t step, int64_t columns, Make make) {
  int64_t column = 0;
  for (; step == 1 && column + kLanes <= columns; column += kLanes) {
    Floats square[kLanes];
    JA_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = make(column + i);
    TransposeSquare(square);
    JA_UNROLL for (int i = 0; i < kLanes; ++i) Store(to + rows[i] + column, square[i]);
  }
  for (; column < columns; ++column) {
    const Floats lanes = make(column);
    for (int i = 0; i < kLanes; ++i) to[rows[i] + column * step] = lanes[i];
  }
}
