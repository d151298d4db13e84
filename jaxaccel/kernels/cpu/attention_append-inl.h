// Rotates new positions, and writes them to our decoder's cache.

// One position's queries, keys and values. Its slot is counted back from the sequence's length.
void AppendPosition(const Attention& job, const Append& step, int64_t sequence, int64_t query, void* scratch) {
  const int64_t size = job.head_size, pairs = step.pairs, row = sequence * job.queries + query;
  const int64_t slot = (job.lengths[sequence] - job.queries + query) % job.slots;
  const float *cos = step.cos + row * pairs, *sin = step.sin + row * pairs;
  for (int64_t head = 0; head < job.heads + 2 * job.kv_heads; ++head) {
    const float* __restrict from = step.qkv + (row * (job.heads + 2 * job.kv_heads) + head) * size;
    float* __restrict to = head < job.heads ? step.q + (row * job.heads + head) * size : static_cast<float*>(scratch);
    const int64_t kv_index = head - job.heads;  // negative for a query, and from `kv_heads` on for a value
    const int64_t rotated_pairs = kv_index < job.kv_heads ? pairs : 0;
    for (int64_t d = 0; d < rotated_pairs; ++d) {
      to[d] = from[d] * cos[d] - from[pairs + d] * sin[d];
      to[pairs + d] = from[pairs + d] * cos[d] + from[d] * sin[d];
    }
    for (int64_t d = 2 * rotated_pairs; d < size; ++d) to[d] = from[d];
    if (kv_index < 0) continue;
    uint16_t* cache = kv_index < job.kv_heads ? step.k : step.v;
    cache += ((sequence * job.kv_heads + kv_index % job.kv_heads) * job.slots + slot) * size;
    int64_t d = 0;
    for (; d + kLanes <= size; d += kLanes) StoreHalves(cache + d, Load<Floats>(to + d));
    if (d < size) {
      uint16_t tail[kLanes];
      StoreHalves(tail, Load<Floats>(to + d));
      __builtin_memcpy(cache + d, tail, (size - d) * sizeof(uint16_t));
    }
  }
}
