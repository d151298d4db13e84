// Where some rows of queries lie in each array, and which keys their mask and bias let them see.

constexpr int kKeys = StridedAttention::kKeyBlock;
constexpr float kInfinity = __builtin_inff(), kLowest = -__FLT_MAX__;

// A key with no more bias than this is taken for hidden. That only decides what is tested before it is skipped.
constexpr float kHidingBias = -5000.0f;

JA_INLINE Floats NanToInfinity(Floats x) { return x == x ? x : Splat(kInfinity); }

class QueryRows {
 public:
  using Job = StridedAttention;

  QueryRows(const Job& job, int64_t group, Range rows) : count(static_cast<int>(rows.end - rows.begin)), job_(job) {
    int64_t origin[Job::kArrays];
    __builtin_memcpy(origin, job.origins, sizeof origin);
    Advance(origin, job.groups, group);
    const int64_t length = job.lengths ? job.lengths[origin[Job::kLengths]] : job.keys.size;
    for (int i = 0; i < RoundUp(count, kLanes); ++i) {
      const int64_t row = rows.begin + Min(i, count - 1), query = row / job.sharing.size;
      int64_t row_offsets[Job::kArrays];
      for (int array = 0; array < Job::kArrays; ++array) {
        row_offsets[array] = origin[array] + query * job.queries.steps[array];
      }
      Advance(row_offsets, job.sharing, row % job.sharing.size);
      for (int array = 0; array <= Job::kOut; ++array) offsets[array][i] = row_offsets[array];
      limits[i] = job.causal ? Max(length - job.queries.size + query + 1, 0) : length;
      if (i == 0 || !Repeats(Job::kMask, i) || !Repeats(Job::kBias, i)) distinct_rows_[distinct_count_++] = {i, -1};
      shares_bias = shares_bias && (i == 0 || Repeats(Job::kBias, i));
    }
    begin = WindowStart(0);
    end = limits[count - 1];
  }

  // The first key from `first` on that any row sees, or `end`. Calls must not go back.
  int64_t FirstSeen(int64_t first) {
    int64_t least = end;
    for (int i = distinct_count_ - 1; i >= 0 && least > first; --i) {
      DistinctRow& distinct = distinct_rows_[i];
      if (distinct.next < first) distinct.next = FirstSeenBy(distinct.row, first);
      least = Min(least, distinct.next);
    }
    return least;
  }

  bool AnySees(int64_t key) {
    for (int i = distinct_count_ - 1; i >= 0; --i) {
      if (Sees(distinct_rows_[i].row, key)) return true;
    }
    return false;
  }

  // Sets `shown` for a block, from the mask or the limits. Returns false, and need not set it, if all is shown.
  bool ReadMask(int64_t first, int64_t keys) {
    if (!job_.mask && first + keys <= limits[0] && first >= WindowStart(count - 1)) return false;
    uint64_t bits = 0, in_all = LowBits(keys);
    for (int i = 0; i < RoundUp(count, kLanes); ++i) {
      if (!job_.mask) {
        bits = LowBits(limits[i] - first) & ~LowBits(WindowStart(i) - first);
      } else if (i == 0 || !Repeats(Job::kMask, i)) {
        bits = MaskBits(i, first, keys);
      }
      shown[0][i] = static_cast<uint32_t>(bits);
      shown[1][i] = static_cast<uint32_t>(bits >> 32);
      in_all &= bits;
    }
    return in_all != LowBits(keys);
  }

  // Over all rows, masked or not. NaN counts as infinity.
  float HighestBias(Range keys) const {
    float highest = -kInfinity;
    for (int i = 0; i < distinct_count_; ++i) highest = Larger(HighestBias(distinct_rows_[i].row, keys), highest);
    return highest;
  }

  const float* Bias(int row, int64_t key) const {
    return job_.bias + offsets[Job::kBias][row] + key * job_.keys.steps[Job::kBias];
  }

  const int count;
  // The last row is repeated up to a whole vector of them.
  int64_t offsets[Job::kOut + 1][kStrip];
  int64_t limits[kStrip];              // the live keys of each row, which never fall from row to row
  uint32_t shown[kKeys / 32][kStrip];  // a bit for each key of a block
  int64_t begin, end;                  // of the keys that are live for any row
  bool shares_bias = true;
  float hiding_bias = -kInfinity;  // the highest that has hidden a key so far

 private:
  // A row whose mask or bias is not that of the row before.
  struct DistinctRow {
    int row;
    int64_t next;  // it sees this key, and none between the last search's start and this
  };

  static void Advance(int64_t* offsets, const Job::Axes& axes, int64_t index) {
    for (int i = axes.count - 1; i >= 0; index /= axes.each[i--].size) {
      const Job::Axis& axis = axes.each[i];
      for (int array = 0; array < Job::kArrays; ++array) offsets[array] += index % axis.size * axis.steps[array];
    }
  }

  static uint64_t LowBits(int64_t count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << Max(count, 0)) - 1; }

  int64_t WindowStart(int row) const { return job_.window ? Max(limits[row] - job_.window, 0) : 0; }

  bool Repeats(Job::Array array, int row) const { return offsets[array][row] == offsets[array][row - 1]; }

  const uint8_t* Mask(int row, int64_t key) const {
    return job_.mask + offsets[Job::kMask][row] + key * job_.keys.steps[Job::kMask];
  }

  uint64_t MaskBits(int row, int64_t first, int64_t keys) const {
    constexpr uint64_t kLowOfEachByte = 0x0101010101010101;
    const uint8_t* mask = Mask(row, first);
    const int64_t step = job_.keys.steps[Job::kMask];
    if (step == 1 && keys == kKeys) {
      __builtin_prefetch(mask + 2 * kKeys - 1, 0, 2);
      uint64_t all = kLowOfEachByte;
      JA_UNROLL for (int key = 0; key < kKeys; key += 8) all &= Load<uint64_t>(mask + key);
      if (all == kLowOfEachByte) return LowBits(kKeys);
    }
    uint64_t bits = 0;
    int64_t key = 0;
    // The product gathers the low bits of eight bytes in its top byte.
    for (; step == 1 && key + 8 <= keys; key += 8) {
      bits |= (Load<uint64_t>(mask + key) & kLowOfEachByte) * 0x0102040810204080 >> 56 << key;
    }
    for (; key < keys; ++key) bits |= static_cast<uint64_t>(mask[key * step] & 1) << key;
    return bits;
  }

  float HighestBias(int row, Range keys) const {
    const auto higher = [](Floats bias, Floats most) { return Larger(NanToInfinity(bias), most); };
    Floats highest = Splat(-kInfinity);
    int64_t key = keys.begin;
    for (; job_.keys.steps[Job::kBias] == 1 && key + kLanes <= keys.end; key += kLanes) {
      highest = higher(Load<Floats>(Bias(row, key)), highest);
    }
    for (; key < keys.end; ++key) highest = higher(Splat(*Bias(row, key)), highest);
    return MaxLane<float>(highest);
  }

  bool Hides(float bias) {
    if (!(bias <= kHidingBias)) return false;
    hiding_bias = Larger(bias, hiding_bias);
    return true;
  }

  bool Sees(int row, int64_t key) {
    return (!job_.mask || *Mask(row, key) & 1) && !(job_.bias && Hides(*Bias(row, key)));
  }

  // Whether the mask alone, or the bias alone, hides the block that starts at `first`.
  JA_INLINE bool HidesBlock(int row, int64_t first) {
    if (job_.mask && job_.keys.steps[Job::kMask] == 1) {
      uint64_t any = 0;
      JA_UNROLL for (int key = 0; key < kKeys; key += 8) any |= Load<uint64_t>(Mask(row, first) + key);
      if (!any) return true;
    }
    return job_.bias && Hides(HighestBias(row, {first, first + kKeys}));
  }

  int64_t FirstSeenBy(int row, int64_t key) {
    while (key < end && !Sees(row, key)) {
      const int64_t start = key;
      while (key % kKeys == 0 && key + kKeys <= end && HidesBlock(row, key)) key += kKeys;
      if (key == start) ++key;
    }
    return key;
  }

  const Job& job_;
  DistinctRow distinct_rows_[kStrip];
  int distinct_count_ = 0;
};
