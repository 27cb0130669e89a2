#include "thread_pool.h"

#include <chrono>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace kvell {
namespace {

// Long enough to bridge the serial parts of a step. Between steps the cores go to the HTTP thread, or idle.
constexpr std::chrono::microseconds kSpinTime{100};

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

#if defined(__x86_64__)
FloatMode::FloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x9fc0); }  // nearest, no traps, FTZ and DAZ
FloatMode::~FloatMode() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
FloatMode::FloatMode() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" ::"r"(uint64_t{1} << 24));  // nearest, no traps, FZ
}
FloatMode::~FloatMode() { asm volatile("msr fpcr, %0" ::"r"(saved_)); }
#else
FloatMode::FloatMode() = default;
FloatMode::~FloatMode() = default;
#endif

template <class Ready>
void ThreadPool::Signal::wait(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 16; ++i) {
      if (ready()) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex);
  ++sleepers;
  changed.wait(lock, ready);
  --sleepers;
}

void ThreadPool::Signal::notify() {
  if (sleepers == 0) return;
  mutex.lock();  // a sleeper that has counted itself is either waiting by now, or will see the change
  mutex.unlock();
  changed.notify_all();
}

ThreadPool::ThreadPool(int threads) : runs_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++jobs_;
  posted_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(size_t count, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (size_t i = 0, threads = runs_.size(); i < threads; ++i) {
    const uint64_t begin = (count * i + threads - 1) / threads, end = (count * (i + 1) + threads - 1) / threads;
    runs_[i].tasks.store(end << 32 | begin, std::memory_order_release);
  }
  ++jobs_;
  posted_.notify();
  take_tasks(0);
  finished_.wait([this] { return unfinished_ == 0; });
}

void ThreadPool::take_tasks(int thread) {
  size_t done = 0;
  for (int i = 0; i < size(); ++i) {
    std::atomic<uint64_t>& tasks = runs_[(thread + i) % size()].tasks;
    for (uint64_t seen = tasks.load(std::memory_order_relaxed); uint32_t(seen) < seen >> 32;) {
      if (!tasks.compare_exchange_weak(seen, seen + 1, std::memory_order_acquire)) continue;
      call_(body_, uint32_t(seen++), thread);
      ++done;
    }
  }
  if (done && unfinished_.fetch_sub(done) == done) finished_.notify();
}

void ThreadPool::serve(int thread) {
  const FloatMode mode;
  for (uint64_t seen = 0; !stopping_;) {
    posted_.wait([&] { return jobs_ != seen; });
    seen = jobs_;
    take_tasks(thread);
  }
}

}  // namespace kvell
