// Reading blocks of keys or values, of any element and layout, as vectors of floats.

// Rows that can be read in whole vectors.
template <Element kElement>
struct KeyBlock {
  static constexpr int64_t kBytes = kElement == Element::kFloat32 ? 4 : 2;

  JA_INLINE Floats At(int64_t key, int64_t feature) const {
    const char* at = data + (key * step + feature) * kBytes;
    if constexpr (kElement == Element::kFloat32) return Load<Floats>(at);
    if constexpr (kElement == Element::kFloat16) return LoadHalves(reinterpret_cast<const uint16_t*>(at));
    return (Floats)(LoadWidened(reinterpret_cast<const uint16_t*>(at)) << 16);
  }

  // The same place in the next block, since the hardware fetches nothing during the arithmetic on this one.
  JA_INLINE void PrefetchNext(int64_t key, int64_t feature) const {
    const uintptr_t next = reinterpret_cast<uintptr_t>(data) + ((key + kKeys) * step + feature) * kBytes;
    if (key + kKeys < live) PrefetchLine(next, kStreamsToL1);
  }

  const char* data;
  int64_t step;
  int64_t live;  // the rows that may be fetched ahead
};

// The keys or the values of one group.
class KeyedArray {
 public:
  using Job = StridedAttention;

  // `staged` has room for a block.
  KeyedArray(const Job& job, Job::Array which, const QueryRows& rows, float* staged)
      : size((which == Job::kK ? job.key_features : job.value_features).size),
        width(RoundUp(size, kLanes)),
        element_(which == Job::kK ? job.k_element : job.v_element),
        bytes_(element_ == Element::kFloat32 ? 4 : 2),
        array_(static_cast<const char*>(which == Job::kK ? job.k : job.v)),
        origin_(rows.offsets[which][0]),
        key_step_(job.keys.steps[which]),
        feature_step_((which == Job::kK ? job.key_features : job.value_features).steps[which]),
        end_(rows.end),
        ring_(job.window ? job.keys.size : 0),
        staged_(staged) {}

  void Prefetch(int64_t first) const {
    const char* row = Row(first);
    for (int64_t key = first; key < Min(RoundUp(first + 1, kKeys), end_); ++key, row += key_step_ * bytes_) {
      for (int64_t byte = 0; byte < size * bytes_; byte += 64) __builtin_prefetch(row + byte, 0, 2);
    }
  }

  // Calls `use` with a KeyBlock, which is in place wherever the layout allows.
  template <class Use>
  JA_INLINE void Read(int64_t first, int64_t keys, Use use) const {
    const bool in_place = feature_step_ == 1 && size == width;
    if (in_place && element_ == Element::kFloat16) return use(InPlace<Element::kFloat16>(first));
    if (in_place && element_ == Element::kBfloat16) return use(InPlace<Element::kBfloat16>(first));
    const Strided rows = Fetch(first, keys);
    const int64_t live = in_place ? end_ - first : 0;
    use(KeyBlock<Element::kFloat32>{reinterpret_cast<const char*>(rows.data), rows.row_step, live});
  }

  // A block as rows of floats that can be read in whole vectors: in place where they are so already.
  Strided Fetch(int64_t first, int64_t keys) const {
    if (element_ == Element::kFloat16) return Stage<Element::kFloat16>(first, keys);
    if (element_ == Element::kBfloat16) return Stage<Element::kBfloat16>(first, keys);
    if (feature_step_ != 1 || size != width) return Stage<Element::kFloat32>(first, keys);
    return {reinterpret_cast<const float*>(Row(first)), key_step_, 1};
  }

  const int64_t size, width;  // of a row, without and with its padding of zeros

 private:
  const char* Row(int64_t key) const { return array_ + (origin_ + (ring_ ? key % ring_ : key) * key_step_) * bytes_; }

  template <Element kElement>
  KeyBlock<kElement> InPlace(int64_t first) const {
    return {Row(first), key_step_, end_ - first};
  }

  template <Element kElement>
  Strided Stage(int64_t first, int64_t keys) const {
    const KeyBlock<kElement> block = InPlace<kElement>(first);
    constexpr int64_t kBytes = KeyBlock<kElement>::kBytes;
    const int64_t whole = feature_step_ == 1 ? size / kLanes * kLanes : 0;
    for (int64_t key = 0; key < keys; ++key) {
      float* to = staged_ + key * width;
      for (int64_t d = 0; d < whole; d += kLanes) {
        block.PrefetchNext(key, d);
        Store(to + d, block.At(key, d));
      }
      for (int64_t d = whole; d < size; d += kLanes) {
        alignas(4) char elements[kLanes * kBytes] = {};
        for (int64_t i = 0; i < Min(kLanes, size - d); ++i) {
          const int64_t at = key * block.step + (d + i) * feature_step_;
          __builtin_memcpy(elements + i * kBytes, block.data + at * kBytes, kBytes);
        }
        Store(to + d, KeyBlock<kElement>{elements, 0, 0}.At(0, 0));
      }
    }
    return {staged_, width, 1};
  }

  const Element element_;
  const int64_t bytes_;
  const char* const array_;
  const int64_t origin_, key_step_, feature_step_, end_;
  const int64_t ring_;  // the slots after which positions wrap, or 0
  float* const staged_;
};

// The two products for a few rows, which widen keys and values in registers. They add their terms in the order that
// `Gemm` does, so a position gives the same bits alone as among others, and a cache serves any later prompt.

// scores[kRows, kKeys] = q[kRows, width] * k[keys, width]'. The last score is repeated up to a whole vector.
template <int kRows, class Block>
void ScoreRows(const float* q, Block k, int64_t keys, int64_t width, float* scores) {
  // The next block is fetched in the order of memory, a few of its rows with each tile of this one.
  int64_t fetched = 0, due = 0;
  for (int64_t d = 0; d < width; d += kLanes) {
    for (int64_t first = 0; first < keys; first += kLanes) {
      for (due += kLanes * kLanes; fetched * width < due; ++fetched) {
        for (int64_t feature = 0; feature < width; feature += 64 / Block::kBytes) k.PrefetchNext(fetched, feature);
      }
      Floats features[kLanes];
      if (first + kLanes <= keys) {
        JA_UNROLL for (int n = 0; n < kLanes; ++n) features[n] = k.At(first + n, d);
      } else {
        JA_UNROLL for (int n = 0; n < kLanes; ++n) features[n] = k.At(Min(first + n, keys - 1), d);
      }
      TransposeSquare(features);
      JA_UNROLL for (int m = 0; m < kRows; ++m) {
        float* to = scores + m * kKeys + first;
        Floats dots = d == 0 ? Floats{} : Load<Floats>(to);
        JA_UNROLL for (int n = 0; n < kLanes; ++n) dots += features[n] * q[m * width + d + n];
        Store(to, dots);
      }
    }
  }
}

// totals[kRows] = totals * decays + the sum of each row of weights[kRows, kKeys].
template <int kRows>
JA_INLINE void AddTotals(const float* weights, int64_t keys, const float* decays, float* totals) {
  float sums[kRows] = {};
  for (int64_t key = 0; key < keys; ++key) {
    JA_UNROLL for (int m = 0; m < kRows; ++m) sums[m] += weights[m * kKeys + key];
  }
  JA_UNROLL for (int m = 0; m < kRows; ++m) totals[m] = totals[m] * decays[m] + sums[m];
}

// sums[kRows, width] += weights[kRows, kKeys] * v[keys, width], for kVectors of features from `first` on.
template <int kRows, int kVectors, class Block>
JA_INLINE void MixTile(const float* weights, Block v, int64_t keys, int64_t first, int64_t width, float* sums) {
  Floats tile[kRows][kVectors] = {};
  for (int64_t key = 0; key < keys; ++key) {
    JA_UNROLL for (int n = 0; n < kVectors; ++n) {
      v.PrefetchNext(key, first + n * kLanes);
      const Floats features = v.At(key, first + n * kLanes);
      JA_UNROLL for (int m = 0; m < kRows; ++m) tile[m][n] += features * weights[m * kKeys + key];
    }
  }
  JA_UNROLL for (int m = 0; m < kRows; ++m) {
    JA_UNROLL for (int n = 0; n < kVectors; ++n) {
      float* to = sums + m * width + first + n * kLanes;
      Store(to, Load<Floats>(to) + tile[m][n]);
    }
  }
}

template <int kRows, class Block>
void MixRows(const float* weights, Block v, int64_t keys, int64_t width, float* sums) {
  int64_t first = 0;
  for (; first + kStrip <= width; first += kStrip) MixTile<kRows, kTileVectors>(weights, v, keys, first, width, sums);
  for (; first < width; first += kLanes) MixTile<kRows, 1>(weights, v, keys, first, width, sums);
}
