#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <thread>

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

// Shared with the helpers, since one may start only after the caller has returned. It then finds no task left,
// and never touches `tasks`.
struct Progress {
  explicit Progress(const Tasks& tasks) : tasks(tasks), count(tasks.count), scratch_bytes(tasks.scratch_bytes) {}

  // What is waited for is running on another thread, and short. Yielding lets that thread in if it lost its core.
  void WaitFor(int64_t finished) const {
    for (int spins = 0; done.load(std::memory_order_acquire) < finished; ++spins) {
      if (spins > 4096) std::this_thread::yield();
    }
  }

  void Work(void* scratch) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
      if (task >= tasks.prepared_by) WaitFor(tasks.prepared_by);
      tasks.run(task, scratch);
      done.fetch_add(1, std::memory_order_release);
    }
  }

  const Tasks& tasks;
  const int64_t count;
  const size_t scratch_bytes;
  std::atomic<int64_t> next{0}, done{0};
};

}  // namespace

bool Run(const Pool& pool, const Tasks& tasks) {
  void* scratch = ThreadScratch(tasks.scratch_bytes);
  if (!scratch) return false;
  const int64_t threads = std::min({pool.threads, tasks.count - tasks.prepared_by, tasks.cost / kCostPerThread});
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks.count; ++task) tasks.run(task, scratch);
    return true;
  }
  const auto progress = std::make_shared<Progress>(tasks);
  for (int64_t helper = 1; helper < threads; ++helper) {
    pool.schedule([progress] {
      if (void* own = ThreadScratch(progress->scratch_bytes)) progress->Work(own);
    });
  }
  progress->Work(scratch);
  progress->WaitFor(tasks.count);
  return true;
}

}  // namespace jaxaccel
