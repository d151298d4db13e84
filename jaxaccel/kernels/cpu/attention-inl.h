// Attention with a running softmax, a block of keys at a time, over the keys that can change the result.

#include "transpose-inl.h"
#include "attention_rows-inl.h"
#include "attention_keys-inl.h"
#include "attention_int16-inl.h"

constexpr float kVanishing = -88.0f;   // a logit this far under its row's peak has a weight of zero
constexpr float kHugeScore = 0x1p96f;  // a hidden key whose score is higher counts as infinite

// The same for all of a call's tasks.
bool HasFewRows(const StridedAttention& job) { return job.queries.size * job.sharing.size <= kLanes; }
bool UsesInt16(const StridedAttention& job) { return kHasPairProducts && job.rounded && !HasFewRows(job); }

size_t FloatAttentionBytes(const StridedAttention& job) {
  const int64_t widths = RoundUp(job.key_features.size, kLanes) + RoundUp(job.value_features.size, kLanes);
  return (widths * (kStrip + kKeys) + kKeys * kStrip) * sizeof(float);
}

size_t AttentionScratchBytes(const StridedAttention& job) {
  return FloatAttentionBytes(job) + (UsesInt16(job) ? Int16Products::ScratchBytes(job) : 0);
}

JA_INLINE Floats WithoutSigns(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

// cap * tanh(x). Near zero the quotient would cancel, and the series takes over.
JA_INLINE Floats SoftCap(Floats x, float cap) {
  const Floats size = WithoutSigns(x), square = x * x, decay = Exp(-2.0f * size);
  const Floats far = (Floats)((Words)((1.0f - decay) / (1.0f + decay)) | ((Words)x & 0x80000000));
  Floats series = Splat(62.0f / 2835);
  constexpr float kTerms[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};
  JA_UNROLL for (float term : kTerms) series = series * square + term;
  return cap * (size < 0.25f ? x * series : far);
}

// At most kStrip rows of queries that share keys and values, with their share of the scratch.
//
// With few rows, as in decoding, a lane is a feature or a key, so that even one query fills the vectors. With many, a
// lane is a row, which makes both products plain and the softmax free of sums across lanes.
class AttentionTask {
 public:
  using Job = StridedAttention;

  AttentionTask(const Job& job, int64_t group, Range rows, void* scratch, Int16Products* int16)
      : job_(job),
        int16_(kHasPairProducts ? int16 : nullptr),
        rows_(job, group, rows),
        count_(rows_.count),
        few_rows_(HasFewRows(job)),
        scores_(static_cast<float*>(scratch)),
        k_(job, Job::kK, rows_, scores_ + kKeys * kStrip),
        v_(job, Job::kV, rows_, scores_ + kKeys * (kStrip + k_.width)),
        q_(scores_ + kKeys * (kStrip + k_.width + v_.width)),
        sums_(q_ + k_.width * kStrip) {
    for (float& peak : peaks_) peak = kLowest;
  }

  void Run() {
    // Hidden keys at the start wait until the others have set the peaks that they are measured against.
    const int64_t start = rows_.FirstSeen(rows_.begin);
    if (few_rows_) {
      k_.Prefetch(start);
      v_.Prefetch(start);
    }
    ReadQueries();
    for (int64_t first = start; first < rows_.end;) {
      int64_t end = Min(RoundUp(first + 1, kKeys), rows_.end);
      while (end - 1 > first && !rows_.AnySees(end - 1)) --end;
      AddBlock(first, end - first);
      first = rows_.FirstSeen(end);
      AddHidden({end, first});
    }
    AddHidden({rows_.begin, start});
    WriteResults();
  }

 private:
  void ReadQueries() {
    const int64_t* offsets = rows_.offsets[Job::kQ];
    const int64_t step = job_.key_features.steps[Job::kQ];
    const float scale = job_.scale;
    Zero(sums_, v_.width * (few_rows_ ? count_ : kStrip));
    if (few_rows_) {
      Zero(q_, count_ * k_.width);
      for (int i = 0; i < count_; ++i) {
        for (int64_t d = 0; d < k_.size; ++d) q_[i * k_.width + d] = job_.q[offsets[i] + d * step] * scale;
      }
      return;
    }
    for (int lane = 0; lane < count_; lane += kLanes) {
      float* to = q_ + lane;
      ReadColumns(job_.q, offsets + lane, step, k_.size, 0,
                  [=](int64_t d, Floats q) { Store(to + d * kStrip, q * scale); });
    }
    if (int16_) int16_->SetQueries(q_, k_.size, count_);
  }

  void WriteResults() {
    const int64_t* offsets = rows_.offsets[Job::kOut];
    const int64_t step = job_.value_features.steps[Job::kOut];
    for (int i = 0; few_rows_ && i < count_; ++i) {
      const float inverse = 1.0f / totals_[i];
      for (int64_t e = 0; e < v_.size; ++e) job_.out[offsets[i] + e * step] = sums_[i * v_.width + e] * inverse;
    }
    for (int lane = 0; !few_rows_ && lane < count_; lane += kLanes) {
      const Floats inverse = 1.0f / Load<Floats>(totals_ + lane);
      const float* sums = sums_ + lane;
      WriteColumns(job_.out, offsets + lane, step, v_.size,
                   [=](int64_t e) { return Load<Floats>(sums + e * kStrip) * inverse; });
    }
    for (int i = 0; i < count_ && rows_.limits[i] == 0; ++i) {
      for (int64_t e = 0; e < v_.size; ++e) job_.out[offsets[i] + e * step] = 0;
    }
  }

  // Keys that no row sees still count under a mild fill, in a row that sees nothing else, or if a score outweighs
  // its bias. They are skipped where a bound on their logits proves that every weight is zero.
  void AddHidden(Range keys) {
    if (keys.begin == keys.end) return;
    float least_peak = kInfinity;
    for (int i = 0; i < count_; ++i) least_peak = peaks_[i] < least_peak ? peaks_[i] : least_peak;
    const auto vanishes = [&](float logit) { return logit - least_peak < kVanishing; };

    const bool adds_to_fill = job_.mask && job_.bias && job_.bias_after_mask;
    const bool fill_vanishes = !job_.mask || vanishes(job_.fill + (adds_to_fill ? rows_.HighestBias(keys) : 0));
    if (fill_vanishes && rows_.hiding_bias == -kInfinity) return;
    const float query_size = QuerySize(), any_score = job_.capped ? __builtin_fabsf(job_.cap) : kHugeScore;
    const bool may_skip = fill_vanishes && query_size < kInfinity;
    if (may_skip && vanishes(rows_.hiding_bias + any_score)) return;

    for (int64_t first = keys.begin; first < keys.end; first += kKeys) {
      const int64_t count = Min(kKeys, keys.end - first);
      // Twice the bound leaves room for the rounding of both.
      if (may_skip && !job_.capped && vanishes(rows_.hiding_bias + 2 * query_size * LargestKey(first, count))) continue;
      AddBlock(first, count);
    }
  }

  // The largest sum of a scaled query's magnitudes. NaN counts as infinity.
  float QuerySize() const {
    float largest = 0;
    const int64_t step = few_rows_ ? kLanes : kStrip, vectors = few_rows_ ? k_.width / kLanes : k_.size;
    for (int i = 0; i < count_; i += few_rows_ ? 1 : kLanes) {
      const float* q = q_ + (few_rows_ ? i * k_.width : i);
      Floats sums{};
      for (int64_t d = 0; d < vectors; ++d) sums += WithoutSigns(Load<Floats>(q + d * step));
      sums = NanToInfinity(sums);
      largest = Larger(few_rows_ ? SumLanes<float>(sums) : MaxLane<float>(sums), largest);
    }
    return largest;
  }

  // The largest magnitude in a block of keys. NaN counts as infinity.
  float LargestKey(int64_t first, int64_t keys) const {
    Floats largest;
    k_.Read(first, keys, [&](auto k) {
      Ints most{};  // magnitudes are in the order of their bits, and integers are compared sooner
      for (int64_t d = 0; d < k_.width; d += kLanes) {
        for (int64_t key = 0; key < keys; ++key) {
          k.PrefetchNext(key, d);
          most = Larger((Ints)WithoutSigns(k.At(key, d)), most);
        }
      }
      largest = NanToInfinity((Floats)most);
    });
    return MaxLane<float>(largest);
  }

  void AddBlock(int64_t first, int64_t keys) {
    const bool masks = rows_.ReadMask(first, keys);
    few_rows_ ? AddToRows(first, keys, masks) : AddToLanes(first, keys, masks);
  }

  void AddToRows(int64_t first, int64_t keys, bool masks) {
    const auto by_fours = [&](auto use) {
      for (int row = 0; row < count_; row += 4) WithCount<4>(count_ - row, [&](auto height) { use(row, height); });
    };
    k_.Read(first, keys, [&](auto k) {
      by_fours([&](int row, auto height) {
        ScoreRows<height.value>(q_ + row * k_.width, k, keys, k_.width, scores_ + row * kKeys);
      });
    });
    float decays[kLanes];
    for (int row = 0; row < count_; ++row) {
      AdjustRow(row, first, keys, masks);
      decays[row] = WeighRow(row, keys);
    }
    v_.Read(first, keys, [&](auto v) {
      by_fours([&](int row, auto height) {
        AddTotals<height.value>(scores_ + row * kKeys, keys, decays + row, totals_ + row);
        MixRows<height.value>(scores_ + row * kKeys, v, keys, v_.width, sums_ + row * v_.width);
      });
    });
  }

  void AddToLanes(int64_t first, int64_t keys, bool masks) {
    if (!int16_ || !int16_->Score(k_, first, keys, scores_)) {
      Zero(scores_, keys * kStrip);
      Gemm(k_.Fetch(first, keys), q_, kStrip, scores_, kStrip, keys, k_.size, count_);
    }
    for (int lane = 0; lane < count_; lane += kLanes) AdjustLanes(lane, first, keys, masks);
    if (int16_ && int16_->AddValues(v_, scores_, peaks_, totals_, sums_)) return;
    for (int lane = 0; lane < count_; lane += kLanes) WeighLanes(lane, keys);
    const Strided v = v_.Fetch(first, keys);
    Gemm({v.data, 1, v.row_step}, scores_, kStrip, sums_, kStrip, v_.size, keys, count_);
  }

  // Turns a row's scores into logits: the cap, then the bias and the mask in their order.
  void AdjustRow(int row, int64_t first, int64_t keys, bool masks) {
    float* scores = scores_ + row * kKeys;
    for (int64_t key = 0; job_.capped && key < keys; key += kLanes) {
      Store(scores + key, SoftCap(Load<Floats>(scores + key), job_.cap));
    }
    const auto mask = [&] {
      for (int64_t key = 0; key < keys; ++key) {
        if (!(rows_.shown[key / 32][row] >> key % 32 & 1)) scores[key] = job_.fill;
      }
    };
    if (masks && job_.bias_after_mask) mask();
    if (job_.bias) {
      const float* bias = rows_.Bias(row, first);
      for (int64_t key = 0; key < keys; ++key) scores[key] += bias[key * job_.keys.steps[Job::kBias]];
    }
    if (masks && !job_.bias_after_mask) mask();
  }

  // The same for a vector of rows.
  void AdjustLanes(int lane, int64_t first, int64_t keys, bool masks) {
    float* scores = scores_ + lane;
    for (int64_t key = 0; job_.capped && key < keys; ++key) {
      Store(scores + key * kStrip, SoftCap(Load<Floats>(scores + key * kStrip), job_.cap));
    }
    const auto mask = [&] {
      const Floats fill = Splat(job_.fill);
      for (int64_t key = 0; key < keys; ++key) {
        const Words shown = Load<Words>(rows_.shown[key / 32] + lane) & 1u << key % 32;
        Store(scores + key * kStrip, shown != 0 ? Load<Floats>(scores + key * kStrip) : fill);
      }
    };
    const auto add = [=](int64_t key, Floats bias) {
      Store(scores + key * kStrip, Load<Floats>(scores + key * kStrip) + bias);
    };
    if (masks && job_.bias_after_mask) mask();
    const int64_t step = job_.keys.steps[Job::kBias];
    if (job_.bias && rows_.shares_bias) {
      const float* bias = rows_.Bias(0, first);
      for (int64_t key = 0; key < keys; ++key) add(key, Splat(bias[key * step]));
    } else if (job_.bias) {
      ReadColumns(job_.bias + first * step, rows_.offsets[Job::kBias] + lane, step, keys, kKeys, add);
    }
    if (masks && !job_.bias_after_mask) mask();
  }

  // Turns a row's logits into weights, and brings what it has summed so far to the new peak. Returns the factor
  // that does so.
  float WeighRow(int row, int64_t keys) {
    float* scores = scores_ + row * kKeys;
    for (int64_t key = keys; key < kKeys; ++key) scores[key] = -kInfinity;
    Floats peaks = Splat(peaks_[row]);
    for (int key = 0; key < kKeys; key += kLanes) peaks = Larger(Load<Floats>(scores + key), peaks);
    const float peak = MaxLane<float>(peaks);
    for (int key = 0; key < kKeys; key += kLanes) Store(scores + key, Exp(Load<Floats>(scores + key) - peak));
    const float decay = Exp(Splat(peaks_[row] - peak))[0];
    for (int64_t e = 0; e < v_.width; ++e) sums_[row * v_.width + e] *= decay;
    peaks_[row] = peak;
    return decay;
  }

  // The same for a vector of rows, and their totals.
  void WeighLanes(int lane, int64_t keys) {
    float* scores = scores_ + lane;
    const Floats old_peak = Load<Floats>(peaks_ + lane);
    Floats peak = old_peak, total{};
    for (int64_t key = 0; key < keys; ++key) peak = Larger(Load<Floats>(scores + key * kStrip), peak);
    for (int64_t key = 0; key < keys; ++key) {
      const Floats weight = Exp(Load<Floats>(scores + key * kStrip) - peak);
      Store(scores + key * kStrip, weight);
      total += weight;
    }
    const Floats decay = Exp(old_peak - peak);
    const float* end = sums_ + v_.size * kStrip;
    for (float* sum = sums_ + lane; sum < end; sum += kStrip) Store(sum, Load<Floats>(sum) * decay);
    Store(totals_ + lane, Load<Floats>(totals_ + lane) * decay + total);
    Store(peaks_ + lane, peak);
  }

  const Job& job_;
  Int16Products* const int16_;  // or null
  QueryRows rows_;
  const int count_;
  const bool few_rows_;
  float* const scores_;
  const KeyedArray k_, v_;
  float *const q_, *const sums_;
  float peaks_[kStrip], totals_[kStrip] = {};
};

void Attend(const StridedAttention& job, int64_t group, Range rows, void* scratch) {
  const auto run = [&](Int16Products* int16) {
    for (int64_t first = rows.begin; first < rows.end; first += kStrip) {
      AttentionTask(job, group, {first, Min(first + kStrip, rows.end)}, scratch, int16).Run();
    }
  };
  if (!UsesInt16(job)) return run(nullptr);
  Int16Products int16(job, static_cast<char*>(scratch) + FloatAttentionBytes(job));
  run(&int16);
}
