// Attention with a running softmax, over the live keys only, a block of them at a time.

constexpr int kKeys = 64;
constexpr float kLowest = -__FLT_MAX__;

size_t AttentionScratchBytes(int64_t head_size) {
  return (RoundUp(head_size, kLanes) * (2 * kStrip + kKeys) + kKeys * kStrip) * sizeof(float);
}

// Some rows of queries that share a key head, with their share of the scratch.
class AttentionTask {
 public:
  AttentionTask(const Attention& job, int64_t sequence, int64_t kv_head, Range rows, void* scratch)
      : job_(job),
        count_(static_cast<int>(rows.end - rows.begin)),
        size_(job.head_size),
        width_(RoundUp(size_, kLanes)),
        first_key_((sequence * job.slots * job.kv_heads + kv_head * (job.by_head ? job.slots : 1)) * size_),
        q_(static_cast<float*>(scratch)),
        sums_(q_ + width_ * kStrip),
        staged_(sums_ + width_ * kStrip),
        scores_(staged_ + width_ * kKeys) {
    const int64_t sharing = job.heads / job.kv_heads, length = job.lengths[sequence];
    for (int i = 0; i < count_; ++i) {
      const int64_t query = (rows.begin + i) / sharing, head = kv_head * sharing + (rows.begin + i) % sharing;
      offsets_[i] = ((sequence * job.queries + query) * job.heads + head) * size_;
      limits_[i] = static_cast<int32_t>(job.causal ? Max(length - job.queries + query + 1, 0) : length);
    }
    for (float& peak : peaks_) peak = kLowest;
  }

  // For decoding: a lane is a feature, so that even one query fills the vectors.
  void AlongFeatures() {
    for (int key = 0; key < 2 * kKeys; ++key) Prefetch(key < kKeys ? job_.k : job_.v, key % kKeys);
    Zero(q_, count_ * width_), Zero(sums_, count_ * width_);
    for (int i = 0; i < count_; ++i) {
      for (int64_t d = 0; d < size_; ++d) q_[i * width_ + d] = job_.q[offsets_[i] + d] * job_.scale;
    }
    for (int64_t first = 0; first < limits_[count_ - 1]; first += kKeys) {
      const int64_t keys = Min(kKeys, limits_[count_ - 1] - first);
      const Strided k = Fetch(job_.k, first, keys);
      for (int row = 0; row < count_; row += 4) {
        WithCount<4>(count_ - row, [&](auto height) { Score<height.value>(k, keys, row); });
      }
      for (int i = 0; i < count_; ++i) WeighRow(i, Min(keys, limits_[i] - first));
      const Strided v = Fetch(job_.v, first, keys);
      Gemm({scores_, kKeys, 1}, v.data, v.row_step, sums_, width_, count_, keys, size_);
    }
    Finish(width_, 1);
  }

  // For prompts: a lane is a query, which makes both products plain and the softmax free of sums across lanes.
  void AlongQueries() {
    Zero(q_, 2 * width_ * kStrip);
    for (int i = 0; i < count_; ++i) {
      for (int64_t d = 0; d < size_; ++d) q_[d * kStrip + i] = job_.q[offsets_[i] + d] * job_.scale;
    }
    for (int64_t first = 0; first < limits_[count_ - 1]; first += kKeys) {
      const int64_t keys = Min(kKeys, limits_[count_ - 1] - first);
      Zero(scores_, keys * kStrip);
      Gemm(Fetch(job_.k, first, keys), q_, kStrip, scores_, kStrip, keys, size_, count_);
      for (int lane = 0; lane < count_; lane += kLanes) WeighLanes(lane, first, keys);
      const Strided v = Fetch(job_.v, first, keys);
      Gemm({v.data, 1, v.row_step}, scores_, kStrip, sums_, kStrip, size_, keys, count_);
    }
    Finish(1, kStrip);
  }

 private:
  // A live 16-bit row, ahead of time, since the hardware fetches nothing during the arithmetic on a block.
  JA_INLINE void Prefetch(const void* array, int64_t key) const {
    if (key >= limits_[count_ - 1] || job_.element == Element::kFloat32) return;
    const uint16_t* row = static_cast<const uint16_t*>(array) + first_key_ + key * KeyStep();
    for (int64_t d = 0; d < size_; d += 32) __builtin_prefetch(row + d, 0, 2);
  }

  int64_t KeyStep() const { return job_.by_head ? size_ : job_.kv_heads * size_; }

  // Keys or values as rows of floats that can be read in whole vectors: in place where they are so already.
  Strided Fetch(const void* array, int64_t first, int64_t keys) const {
    const int64_t step = KeyStep(), start = first_key_ + first * step;
    if (job_.element == Element::kFloat32 && size_ == width_) {
      return {static_cast<const float*>(array) + start, step, 1};
    }
    for (int64_t key = 0; key < keys; ++key) {
      float* to = staged_ + key * width_;
      if (job_.element == Element::kFloat32) {
        Store(to + width_ - kLanes, Floats{});
        __builtin_memcpy(to, static_cast<const float*>(array) + start + key * step, size_ * sizeof(float));
        continue;
      }
      const auto widen = [&](const uint16_t* bits) {
        return job_.element == Element::kFloat16 ? LoadHalves(bits) : (Floats)(LoadWidened(bits) << 16);
      };
      const uint16_t* from = static_cast<const uint16_t*>(array) + start + key * step;
      int64_t d = 0;
      Prefetch(array, first + kKeys + key);
      for (; d + kLanes <= size_; d += kLanes) Store(to + d, widen(from + d));
      if (d < size_) {
        uint16_t tail[kLanes] = {};
        __builtin_memcpy(tail, from + d, (size_ - d) * sizeof(uint16_t));
        Store(to + d, widen(tail));
      }
    }
    return {staged_, width_, 1};
  }

  template <int kRows>
  void Score(Strided k, int64_t keys, int row) {
    const float* q = q_ + row * width_;
    for (int64_t key = 0; key < keys; ++key, k.data += k.row_step) {
      Floats dots[kRows] = {};
      for (int64_t d = 0; d < width_; d += kLanes) {
        const Floats features = Load<Floats>(k.data + d);
        JA_UNROLL for (int m = 0; m < kRows; ++m) dots[m] += features * Load<Floats>(q + m * width_ + d);
      }
      JA_UNROLL for (int m = 0; m < kRows; ++m) scores_[(row + m) * kKeys + key] = SumLanes<float>(dots[m]);
    }
  }

  // Turns a row's scores into weights, and brings what it has summed so far to the new peak.
  void WeighRow(int row, int64_t visible) {
    float* scores = scores_ + row * kKeys;
    for (int64_t key = Max(visible, 0); key < kKeys; ++key) scores[key] = -__builtin_inff();
    Floats peaks = Splat(peaks_[row]), totals{};
    for (int key = 0; key < kKeys; key += kLanes) peaks = Larger(Load<Floats>(scores + key), peaks);
    const float peak = MaxLane<float>(peaks);
    for (int key = 0; key < kKeys; key += kLanes) {
      const Floats weights = Exp(Load<Floats>(scores + key) - peak);
      Store(scores + key, weights);
      totals += weights;
    }
    const float decay = Exp(Splat(peaks_[row] - peak))[0];
    for (int64_t d = 0; d < width_; ++d) sums_[row * width_ + d] *= decay;
    totals_[row] = totals_[row] * decay + SumLanes<float>(totals);
    peaks_[row] = peak;
  }

  // The same for a vector of queries.
  void WeighLanes(int lane, int64_t first, int64_t keys) {
    float* scores = scores_ + lane;
    const Ints visible = Load<Ints>(limits_ + lane) - static_cast<int32_t>(first);
    const Floats old_peak = Load<Floats>(peaks_ + lane);
    Floats peak = old_peak, total{};
    for (int32_t key = 0; key < keys; ++key) {
      const Floats score = visible > key ? Load<Floats>(scores + key * kStrip) : Splat(-__builtin_inff());
      Store(scores + key * kStrip, score);
      peak = Larger(score, peak);
    }
    for (int64_t key = 0; key < keys; ++key) {
      const Floats weight = Exp(Load<Floats>(scores + key * kStrip) - peak);
      Store(scores + key * kStrip, weight);
      total += weight;
    }
    const Floats decay = Exp(old_peak - peak);
    for (float* sum = sums_ + lane; sum < sums_ + size_ * kStrip; sum += kStrip) Store(sum, Load<Floats>(sum) * decay);
    Store(totals_ + lane, Load<Floats>(totals_ + lane) * decay + total);
    Store(peaks_ + lane, peak);
  }

  void Finish(int64_t row_step, int64_t feature_step) {
    for (int i = 0; i < count_; ++i) {
      const float inverse = 1.0f / totals_[i];
      for (int64_t d = 0; d < size_; ++d) {
        job_.out[offsets_[i] + d] = limits_[i] ? sums_[i * row_step + d * feature_step] * inverse : 0.0f;
      }
    }
  }

  const Attention& job_;
  const int count_;
  const int64_t size_, width_, first_key_;
  float *const q_, *const sums_, *const staged_, *const scores_;
  int64_t offsets_[kStrip];      // of each row in q and in the output
  int32_t limits_[kStrip] = {};  // the keys that each row sees, which never fall from row to row
  float peaks_[kStrip], totals_[kStrip] = {};
};

void Attend(const Attention& job, int64_t sequence, int64_t kv_head, Range rows, void* scratch) {
  AttentionTask task(job, sequence, kv_head, rows, scratch);
  // The choice is the same for all of a call's tasks.
  if (job.queries * (job.heads / job.kv_heads) <= kLanes) return task.AlongFeatures();
  task.AlongQueries();
}

// One position's queries, keys and values. Its slot is counted back from the sequence's length.
void AppendPosition(const Attention& job, const Append& step, int64_t sequence, int64_t query, void* scratch) {
  const int64_t size = job.head_size, pairs = step.pairs, row = sequence * job.queries + query;
  const int64_t slot = job.lengths[sequence] - job.queries + query;
  const float *cos = step.cos + row * pairs, *sin = step.sin + row * pairs;
  for (int64_t head = 0; head < job.heads + 2 * job.kv_heads; ++head) {
    const float* __restrict from = step.qkv + (row * (job.heads + 2 * job.kv_heads) + head) * size;
    float* __restrict to = head < job.heads ? step.q + (row * job.heads + head) * size : static_cast<float*>(scratch);
    const int64_t own = head - job.heads, turned = own < job.kv_heads ? pairs : 0;
    for (int64_t d = 0; d < turned; ++d) {
      to[d] = from[d] * cos[d] - from[pairs + d] * sin[d];
      to[pairs + d] = from[pairs + d] * cos[d] + from[d] * sin[d];
    }
    for (int64_t d = 2 * turned; d < size; ++d) to[d] = from[d];
    if (own < 0) continue;
    uint16_t* cache = own < job.kv_heads ? step.k : step.v;
    cache += ((sequence * job.kv_heads + own % job.kv_heads) * job.slots + slot) * size;
    int64_t d = 0;
    for (; d + kLanes <= size; d += kLanes) StoreHalves(cache + d, Load<Floats>(to + d));
    if (d < size) {
      uint16_t tail[kLanes];
      StoreHalves(tail, Load<Floats>(to + d));
      __builtin_memcpy(cache + d, tail, (size - d) * sizeof(uint16_t));
    }
  }
}
