// Attention's two products for many rows in int16, which x86 multiplies two to a lane. A block that would lose too
// much is left to float32.

#ifdef JA_PAIR_PRODUCTS
constexpr bool kHasPairProducts = true;
#else
constexpr bool kHasPairProducts = false;
JA_INLINE Ints AddPairProducts(Ints, Ints, Ints) { __builtin_trap(); }
#endif

// Vectors are scaled to these lengths, so that by Cauchy-Schwarz no sum passes 2^31. A weight is at most 2^14, so a
// block of them is at most 2^17 long.
constexpr float kQueryKeyLength = 32700, kValueLength = 16300;
constexpr int kWeightBits = 14;
// A logit is off by about 1.3e-5 times the lengths of its query and key.
constexpr float kMaxLengthProduct = 100;
// The most that the lengths of a block's values may differ by. The short ones may be all that counts: the long ones
// may be hidden, or a short one may have nearly all the weight.
constexpr float kMaxValueSpread = 16;
constexpr float kShortest = 1e-15f;  // squares lose their precision a little below it

// Rounds `low` and `high` to the two halves of each lane.
JA_INLINE Words RoundPair(Floats low, Floats high) {
  return ((Words)(low + kRounder) & 0xFFFF) | (Words)(high + kRounder) << 16;
}

// At least kShortest. NaN counts as infinity.
JA_INLINE Floats Lengths(Floats squares) {
  squares = NanToInfinity(squares + kShortest * kShortest);
  JA_UNROLL for (int i = 0; i < kLanes; ++i) squares[i] = __builtin_sqrtf(squares[i]);
  return squares;
}

template <int kRows, int kVectors, class Finish>
JA_INLINE void PairTile(const int32_t* a, int64_t row_step, int64_t pair_step, const int32_t* b, int64_t pairs,
                        Finish finish) {
  Ints sums[kRows][kVectors] = {};
  for (int64_t pair = 0; pair < pairs; ++pair, a += pair_step, b += kStrip) {
    Ints w[kVectors];
    JA_UNROLL for (int n = 0; n < kVectors; ++n) w[n] = Load<Ints>(b + n * kLanes);
    JA_UNROLL for (int m = 0; m < kRows; ++m) {
      const Ints x = Splat(a[m * row_step]);
      JA_UNROLL for (int n = 0; n < kVectors; ++n) sums[m][n] = AddPairProducts(sums[m][n], w[n], x);
    }
  }
  JA_UNROLL for (int m = 0; m < kRows; ++m) {
    JA_UNROLL for (int n = 0; n < kVectors; ++n) finish(m, n * kLanes, ToFloats(sums[m][n]));
  }
}

// Calls `finish(row, column, sums)` for each vector of a[rows, pairs] * b[pairs, columns]. It reads `a` up to a whole
// tile of rows.
template <class Finish>
void PairGemm(const int32_t* a, int64_t row_step, int64_t pair_step, const int32_t* b, int64_t rows, int64_t pairs,
              int columns, Finish finish) {
  static_assert(kLanes % kTileRows == 0);
  WithCount<kTileVectors>(CeilDiv(columns, kLanes), [&](auto vectors) {
    for (int64_t row = 0; row < rows; row += kTileRows) {
      PairTile<kTileRows, vectors.value>(a + row * row_step, row_step, pair_step, b, pairs,
                                         [=](int m, int column, Floats sums) { finish(row + m, column, sums); });
    }
  });
}

// Serves the strips of rows of one task, one after the other, and keeps their rounded keys and values.
class Int16Products {
 public:
  static size_t ScratchBytes(const StridedAttention& job) {
    const Sizes sizes(job);
    return ((sizes.pairs + kKeys / 2) * kStrip + sizes.slots * sizes.slot_words) * sizeof(int32_t);
  }

  Int16Products(const StridedAttention& job, void* scratch)
      : sizes_(job),
        gain_(job.capped ? __builtin_fabsf(job.cap) : 1),
        q_(static_cast<int32_t*>(scratch)),
        weights_(q_ + sizes_.pairs * kStrip),
        slots_(weights_ + kKeys / 2 * kStrip) {}

  // Starts a strip, from its scaled queries as [size, kStrip].
  void SetQueries(const float* q, int64_t size, int count) {
    count_ = count;
    longest_query_ = 0;
    for (int lane = 0; lane < count; lane += kLanes) {
      const auto feature = [=](int64_t d) { return d < size ? Load<Floats>(q + d * kStrip + lane) : Floats{}; };
      Floats squares{};
      for (int64_t d = 0; d < size; ++d) squares += feature(d) * feature(d);
      const Floats lengths = Lengths(squares), scales = kQueryKeyLength / lengths;
      longest_query_ = Larger(MaxLane<float>(lengths), longest_query_);
      Store(query_units_ + lane, lengths * (1 / kQueryKeyLength));
      for (int64_t pair = 0; pair < sizes_.pairs; ++pair) {
        const int64_t d = pair + pair / kLanes * kLanes;
        Store(q_ + pair * kStrip + lane, RoundPair(feature(d) * scales, feature(d + kLanes) * scales));
      }
    }
  }

  // Starts a block, and writes its scores as [keys, kStrip]. Returns false if they would not be exact enough.
  bool Score(const KeyedArray& k, int64_t first, int64_t keys, float* scores) {
    const int64_t slot = first / kKeys % sizes_.slots;
    block_ = &blocks_[slot];
    k_ = slots_ + slot * sizes_.slot_words;
    if (block_->first != first || block_->keys != keys) {
      *block_ = {first, keys};
      RoundKeys(k.Fetch(first, keys), k.width);
    }
    if (!(gain_ * longest_query_ * block_->longest_key <= kMaxLengthProduct)) return false;
    float units[kStrip];
    for (int i = 0; i < kStrip; ++i) units[i] = query_units_[i] * (block_->longest_key / kQueryKeyLength);
    PairGemm(k_, sizes_.pairs, 1, q_, keys, sizes_.pairs, count_, [scores, &units](int64_t key, int lane, Floats sums) {
      Store(scores + key * kStrip + lane, sums * Load<Floats>(units + lane));
    });
    return true;
  }

  // Weighs the block's logits, and adds its values to the running softmax. Returns false, and changes nothing, if that
  // would not be exact enough.
  bool AddValues(const KeyedArray& v, const float* logits, float* peaks, float* totals, float* sums) {
    int32_t* values = k_ + kKeys * sizes_.pairs;
    float* value_units = reinterpret_cast<float*>(values + kKeys / 2 * v.width);
    if (block_->value_spread == 0) RoundValues(v.Fetch(block_->first, block_->keys), v.width, values, value_units);
    if (block_->value_spread > kMaxValueSpread) return false;

    float decays[kStrip], shares[kStrip];
    for (int lane = 0; lane < count_; lane += kLanes) {
      Floats block_peak;
      const Floats block_total = RoundWeights(logits + lane, weights_ + lane, block_peak);
      const Floats old_peak = Load<Floats>(peaks + lane), peak = Larger(block_peak, old_peak);
      const Floats decay = Exp(old_peak - peak), share = Exp(block_peak - peak) * (1.0f / (1 << kWeightBits));
      Store(decays + lane, decay);
      Store(shares + lane, share);
      Store(totals + lane, Load<Floats>(totals + lane) * decay + block_total * share);
      Store(peaks + lane, peak);
    }
    PairGemm(values, 1, v.width, weights_, v.size, CeilDiv(block_->keys, 2), count_,
             [sums, value_units, &decays, &shares](int64_t e, int lane, Floats products) {
               float* to = sums + e * kStrip + lane;
               products *= Load<Floats>(shares + lane) * value_units[e];
               Store(to, Load<Floats>(to) * Load<Floats>(decays + lane) + products);
             });
    return true;
  }

 private:
  static constexpr int64_t kMaxSlots = 64, kMaxWords = 1 << 20;

  struct Sizes {
    explicit Sizes(const StridedAttention& job)
        : pairs(RoundUp(job.key_features.size, 2 * kLanes) / 2),
          slot_words(kKeys * pairs + (kKeys / 2 + 1) * RoundUp(job.value_features.size, kLanes)),
          slots(Max(Min(Min(CeilDiv(job.keys.size, kKeys), kMaxSlots), kMaxWords / slot_words), 1)) {}

    const int64_t pairs;       // of a key: each feature of an even vector, with the one `kLanes` after it
    const int64_t slot_words;  // keys as [kKeys, pairs], values as [kKeys / 2, width], and a unit for each feature
    const int64_t slots;
  };

  struct Block {
    int64_t first = 0, keys = 0;
    float longest_key = 0;
    float value_spread = 0;  // 0 until the values are rounded; infinite if they cannot be
  };

  // Of the block's shortest and longest rows.
  void MeasureRows(Strided rows, int64_t width, float& shortest, float& longest) const {
    Floats negated_least = Splat(-kInfinity), most{};
    const int64_t keys = block_->keys;
    for (int64_t first = 0; first < keys; first += kLanes) {
      Floats squares[kLanes] = {};
      for (int64_t d = 0; d < width; d += kLanes) {
        JA_UNROLL for (int i = 0; i < kLanes; ++i) {
          const Floats features = Load<Floats>(rows.data + Min(first + i, keys - 1) * rows.row_step + d);
          squares[i] += features * features;
        }
      }
      const Floats lengths = Lengths(SumEach(squares));
      most = Larger(lengths, most);
      negated_least = Larger(-lengths, negated_least);
    }
    shortest = -MaxLane<float>(negated_least);
    longest = MaxLane<float>(most);
  }

  void RoundKeys(Strided k, int64_t width) {
    float shortest;
    MeasureRows(k, width, shortest, block_->longest_key);
    const float scale = kQueryKeyLength / block_->longest_key;
    const int64_t keys = block_->keys;
    int32_t* to = k_;
    for (int64_t key = 0; key < keys; ++key, k.data += k.row_step) {
      for (int64_t d = 0; d < width; d += 2 * kLanes, to += kLanes) {
        const Floats high = d + kLanes < width ? Load<Floats>(k.data + d + kLanes) : Floats{};
        Store(to, RoundPair(Load<Floats>(k.data + d) * scale, high * scale));
      }
    }
  }

  // Each feature has a scale of its own. A pair is one feature of two keys.
  void RoundValues(Strided v, int64_t width, int32_t* to, float* units) {
    float shortest, longest;
    MeasureRows(v, width, shortest, longest);
    block_->value_spread = longest > 1e3f * kShortest && longest < 1e18f ? longest / shortest : kInfinity;
    const int64_t keys = block_->keys;
    for (int64_t e = 0; e < width; e += kLanes) {
      const auto value = [=](int64_t key) {
        return key < keys ? Load<Floats>(v.data + key * v.row_step + e) : Floats{};
      };
      Floats even{}, odd{};
      for (int64_t key = 0; key < keys; key += 2) {
        even += value(key) * value(key);
        odd += value(key + 1) * value(key + 1);
      }
      const Floats lengths = Lengths(even + odd), scales = kValueLength / lengths;
      Store(units + e, lengths * (1 / kValueLength));
      for (int64_t key = 0; key < keys; key += 2) {
        Store(to + key / 2 * width + e, RoundPair(value(key) * scales, value(key + 1) * scales));
      }
    }
  }

  // 2^kWeightBits * e^x for x <= 0, within 8e-5; 0 for -inf, and NaN for NaN.
  static JA_INLINE Floats Weight(Floats x) {
    constexpr float kExponent = 127 + kWeightBits;
    const Floats power = Larger(Splat(-kExponent), x * 1.44269504f), shifted = power + (kRounder + kExponent);
    const Floats r = power - (shifted - (kRounder + kExponent));
    return (((0.05517167f * r + 0.24261112f) * r + 0.69326099f) * r + 0.99992807f) * (Floats)((Words)shifted << 23);
  }

  // Weights are relative to the block's own peak, so that many small ones do not vanish beside an earlier large one.
  // Returns their total.
  JA_INLINE Floats RoundWeights(const float* logits, int32_t* to, Floats& peak) const {
    const int64_t keys = block_->keys;
    const auto logit = [=](int64_t key) {
      return key < keys ? Load<Floats>(logits + key * kStrip) : Splat(-kInfinity);
    };
    Floats even = Splat(kLowest), odd = even, total{};
    for (int64_t key = 0; key < keys; key += 2) {
      even = Larger(logit(key), even);
      odd = Larger(logit(key + 1), odd);
    }
    const Floats most = Larger(even, odd);
    for (int64_t key = 0; key < keys; key += 2, to += kStrip) {
      // Equal weights, as under a mild fill, would all be rounded the same way. These offsets halve that error.
      const Floats low = Weight(logit(key) - most) + 0.25f, high = Weight(logit(key + 1) - most) - 0.25f;
      Store(to, RoundPair(low, high));
      total += ((low + kRounder) - kRounder) + ((high + kRounder) - kRounder);
    }
    peak = most;
    return total;
  }

  const Sizes sizes_;
  const float gain_;  // the most by which a cap can enlarge an error
  int32_t *const q_, *const weights_, *const slots_;
  Block blocks_[kMaxSlots];
  int count_ = 0;
  float longest_query_ = 0, query_units_[kStrip] = {};
  Block* block_ = nullptr;
  int32_t* k_ = nullptr;  // the current block's slot
};
