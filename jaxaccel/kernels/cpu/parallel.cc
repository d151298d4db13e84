#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

#include "sizes.h"

namespace jaxaccel {
namespace {

// Less work than this is done before another thread would have woken.
constexpr int64_t kCostPerThread = 150 * 1024;

void* ThreadScratch(size_t bytes) {
  thread_local Memory memory;
  thread_local size_t size = 0;
  if (!memory || size < bytes) memory = Allocate(size = bytes);
  return memory.get();
}

// A pool may run work, ours or an earlier call's, inside `schedule`. A helper that starts there leaves at once: the
// caller is about to do the tasks itself, and holds this thread's scratch.
thread_local bool is_scheduling = false;

void Schedule(const Pool& pool, std::function<void()> helper) {
  is_scheduling = true;
  pool.schedule(std::move(helper));
  is_scheduling = false;
}

struct ByteRange {
  uintptr_t begin = 0, end = 0;

  // Prefetches the first few, and drops them.
  void Prefetch(uintptr_t count) {
    for (count = std::min(begin + count, end); begin < count; begin += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(begin), 0, 2);
    }
  }
};

// The progress of one call. Its helpers share the ownership, since one may start only after the caller has returned.
// That one then finds no task left, and never touches `tasks_`.
class SharedTasks {
 public:
  SharedTasks(const Tasks& tasks, int64_t threads)
      : scratch_bytes(tasks.scratch_bytes), tasks_(tasks), shares_(threads) {
    first_.end = tasks.prepared_by;
    const int64_t rest = tasks.count - tasks.prepared_by;
    for (int64_t thread = 0; thread < threads; ++thread) {
      shares_[thread].next = tasks.prepared_by + CeilDiv(rest * thread, threads);
      shares_[thread].end = tasks.prepared_by + CeilDiv(rest * (thread + 1), threads);
      if (tasks.stream_step == 0) continue;
      const uintptr_t begin = tasks.stream(shares_[thread].next - tasks.prepared_by);
      shares_[thread].bytes = {begin, begin + (shares_[thread].end - shares_[thread].next) * tasks.stream_step};
    }
  }

  // A thread begins with a run of tasks of its own, so that it reads memory in one stream. Then it helps the others.
  void Work(size_t thread, void* scratch) {
    ByteRange(shares_[thread % shares_.size()].bytes).Prefetch(4096);
    Drain(first_, scratch);
    WaitFor(first_.end);
    for (size_t i = 0; i < shares_.size(); ++i) Drain(shares_[(thread + i) % shares_.size()], scratch);
  }

  // What is waited for is running on another thread, and short. Yielding lets that thread in if it lost its core.
  void WaitFor(int64_t finished) const {
    for (int64_t spins = 0; done_.load(std::memory_order_acquire) < finished; ++spins) {
      if (spins > 16384) std::this_thread::yield();
    }
  }

  // For any thread but the caller. Returns the memory of its share.
  ByteRange Help() {
    const size_t thread = helpers_.fetch_add(1, std::memory_order_relaxed) + 1;
    if (void* scratch = ThreadScratch(scratch_bytes)) Work(thread, scratch);
    return shares_[thread % shares_.size()].bytes;
  }

  const size_t scratch_bytes;

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
    ByteRange bytes;
  };

  void Drain(Share& share, void* scratch) {
    int64_t finished = 0;
    for (int64_t task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end; ++finished) {
      tasks_.run(task, scratch);
    }
    if (finished) done_.fetch_add(finished, std::memory_order_release);
  }

  const Tasks& tasks_;
  std::atomic<size_t> helpers_{0};
  Share first_;
  std::vector<Share> shares_;
  alignas(64) std::atomic<int64_t> done_{0};
};

// Where helpers wait between the calls of a decoder's step, each of which is about as short as waking a thread.
class WorkerQueue {
 public:
  static WorkerQueue& Get() {
    static WorkerQueue* queue = new WorkerQueue;  // never destroyed, since a helper may be here when the process ends
    return *queue;
  }

  // If a helper is just leaving, this call goes without it and the next one sends for another.
  void Post(const Pool& pool, const std::shared_ptr<SharedTasks>& shared, int64_t helpers) {
    {
      const std::lock_guard<SpinLock> guard(lock_);
      latest_ = shared;
    }
    posts_.fetch_add(1, std::memory_order_release);
    // Counted once, since a helper may have left again by the time that `schedule` returns.
    for (int64_t missing = helpers - workers_.load(std::memory_order_relaxed); missing > 0; --missing) {
      ++workers_;
      Schedule(pool, [this] {
        if (!is_scheduling) Serve();
        --workers_;
      });
    }
  }

 private:
  struct SpinLock {
    std::atomic<bool> held{false};
    void lock() {
      while (held.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
    }
    void unlock() { held.store(false, std::memory_order_release); }
  };

  // Every token makes the same calls, so a waiting helper fetches what it read after this call the last time.
  void Serve() {
    using Clock = std::chrono::steady_clock;
    constexpr uintptr_t kMaxAhead = 384 * 1024, kTableSize = 4093;
    thread_local std::vector<ByteRange> next_reads(kTableSize);
    ByteRange* next_read = nullptr;
    ByteRange ahead;
    uint64_t served = 0;
    for (auto since = Clock::now(); !served || Clock::now() - since < std::chrono::microseconds(100);) {
      const uint64_t posts = posts_.load(std::memory_order_acquire);
      if (posts == served) {
        ahead.Prefetch(1024);
        continue;
      }
      served = posts;
      if (const ByteRange read = Latest()->Help(); read.begin < read.end) {
        if (next_read) *next_read = {read.begin, std::min(read.end, read.begin + kMaxAhead)};
        next_read = &next_reads[read.begin / 64 % kTableSize];
        ahead = *next_read;
      }
      since = Clock::now();
    }
  }

  std::shared_ptr<SharedTasks> Latest() {
    const std::lock_guard<SpinLock> guard(lock_);
    return latest_;
  }

  SpinLock lock_;
  std::shared_ptr<SharedTasks> latest_;
  std::atomic<int64_t> workers_{0};
  alignas(64) std::atomic<uint64_t> posts_{0};
};

}  // namespace

bool Run(const Pool& pool, const Tasks& tasks) {
  void* scratch = ThreadScratch(tasks.scratch_bytes);
  if (!scratch) return false;
  const int64_t least = pool.linger ? kCostPerThread / 4 : kCostPerThread;
  const int64_t threads = std::min({pool.threads, tasks.count - tasks.prepared_by, tasks.cost / least});
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks.count; ++task) tasks.run(task, scratch);
    return true;
  }
  const auto shared = std::make_shared<SharedTasks>(tasks, threads);
  if (pool.linger) {
    WorkerQueue::Get().Post(pool, shared, threads - 1);
  } else {
    for (int64_t helper = 1; helper < threads; ++helper) {
      Schedule(pool, [shared] {
        if (!is_scheduling) shared->Help();
      });
    }
  }
  shared->Work(0, scratch);
  shared->WaitFor(tasks.count);
  return true;
}

}  // namespace jaxaccel
