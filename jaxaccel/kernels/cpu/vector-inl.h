// Vectors of `kLanes` 32-bit lanes, through the vector extension of GCC and Clang.
// Like every *-inl.h file, this one is compiled once per instruction set, inside an unnamed namespace.

#define JA_INLINE inline __attribute__((always_inline))
#define JA_INLINE_LAMBDA __attribute__((always_inline))
#define JA_UNROLL _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

template <class T>
JA_INLINE T Load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
JA_INLINE void Store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// The address is an integer because it may lie past an array, which a prefetch ignores.
JA_INLINE void PrefetchLine(uintptr_t address, bool to_l1) {
  if (to_l1) return __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 3);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

__attribute__((noinline)) Floats LoadFew(const float* from, int count) {
  Floats value{};
  __builtin_memcpy(&value, from, count * sizeof(float));
  return value;
}

// The vector that begins at `first`, with zeros from `end` on.
JA_INLINE Floats LoadSome(const float* from, int first, int end) {
  if (first + kLanes <= end) return Load<Floats>(from + first);
  return first < end ? LoadFew(from + first, end - first) : Floats{};
}

// Stores the first `count` lanes, where that may be more or fewer than there are.
JA_INLINE void StoreSome(float* to, Floats value, int64_t count) {
  if (count >= kLanes) return Store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

// Subtracting zero broadcasts, and unlike adding it, needs no instruction.
JA_INLINE Floats Splat(float value) { return value - Floats{}; }
JA_INLINE Ints Splat(int32_t value) { return value - Ints{}; }
JA_INLINE Floats ToFloats(Ints value) { return __builtin_convertvector(value, Floats); }

template <class V>
JA_INLINE V Larger(V a, V b) {
  return a > b ? a : b;
}

// Combines the lanes in a tree of halves.
template <class T, int kCount, class Op>
JA_INLINE T FoldLanes(const void* lanes, Op op) {
  typedef T Half __attribute__((vector_size(2 * kCount)));
  const Half half = op(Load<Half>(lanes), Load<Half>(static_cast<const char*>(lanes) + sizeof(Half)));
  if constexpr (kCount == 4) {
    return op(half[0], half[1]);
  } else {
    return FoldLanes<T, kCount / 2>(&half, op);
  }
}

template <class T, class V>
JA_INLINE T SumLanes(V value) {
  return FoldLanes<T, kLanes>(&value, [](auto a, auto b) { return a + b; });
}

template <class T, class V>
JA_INLINE T MaxLane(V value) {
  return FoldLanes<T, kLanes>(&value, [](auto a, auto b) { return Larger(a, b); });
}

// Adding this to a float under 2^22 leaves the nearest integer in its low bits, with ties to even.
constexpr float kRounder = 12582912.0f;

JA_INLINE Ints RoundToInts(Floats value) { return (Ints)(value + kRounder) - (Ints)Splat(kRounder); }

// The float16 in the low half of each lane. No float32 subnormal arises, since XLA's threads flush those to zero.
JA_INLINE Floats HalfBitsToFloats(Words bits) {
  const Ints magnitude = (Ints)(bits & 0x7FFF);
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7C00 ? Splat(224 << 23) : Splat(112 << 23));
  const Ints value = magnitude < 0x400 ? (Ints)(ToFloats(magnitude) * 0x1p-24f) : normal;
  return (Floats)((Words)value | (bits & 0x8000) << 16);
}

// To the nearest float16, with ties to even.
JA_INLINE Halves FloatsToHalfBits(Floats x) {
  const Words size = (Words)x & 0x7FFFFFFF;
  const Words normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Words small = (Words)((Floats)size + 0.5f) - (126 << 23);  // the sum's last bit is worth 2^-24
  const Words huge = size > 0x7F800000 ? (Words)Splat(0x7E00) : (Words)Splat(0x7C00);
  const Words bits = size < (113 << 23) ? small : size < (143 << 23) ? normal : huge;
  return __builtin_convertvector(bits | ((Words)x >> 16 & 0x8000), Halves);
}

// e^x for x <= 0, within 2 ulp; 0 under -87, and NaN for NaN.
JA_INLINE Floats Exp(Floats x) {
  const Floats shifted = x * 1.44269504f + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first of them exact
  Floats series = Splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  JA_UNROLL for (float term : kTerms) series = series * r + term;
  return x < -87.0f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

// Calls `f` with a count from 1 to kMax as a compile-time constant.
template <int kValue>
struct Count {
  static constexpr int value = kValue;
};

template <int kMax, class F>
JA_INLINE void WithCount(int64_t count, F&& f) {
  if constexpr (kMax > 1) {
    if (count < kMax) return WithCount<kMax - 1>(count, f);
  }
  f(Count<kMax>{});
}
