// Persistent workers that share out the tasks of one job at a time.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace kvell {

// Flushes denormals to zero while it lives, whatever mode the host program chose: all threads must round alike.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();
  FloatMode(const FloatMode&) = delete;

 private:
  uint64_t saved_ = 0;
};

// A job ends when its tasks are done, not when all threads have arrived, so a worker that has lost its core delays
// nothing unless it holds a task. Each thread starts on its own run of tasks, which keeps its memory reads sequential,
// and then helps with the others'.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // the caller of run() counts as one
  ~ThreadPool();

  int size() const { return int(runs_.size()); }

  // Calls body(task, thread) for each task below count. One caller at a time; body must not throw.
  template <class Body>
  void run(size_t count, const Body& body) {
    if (count <= 1 || size() == 1) {
      for (size_t task = 0; task < count; ++task) body(task, 0);
      return;
    }
    dispatch(count, &body,
             [](const void* b, size_t task, int thread) { (*static_cast<const Body*>(b))(task, thread); });
  }

 private:
  using Call = void (*)(const void* body, size_t task, int thread);

  // A condition that threads wait for: they spin for a moment, then sleep.
  struct Signal {
    template <class Ready>
    void wait(Ready ready);
    void notify();

    std::atomic<int> sleepers{0};
    std::mutex mutex;
    std::condition_variable changed;
  };

  struct alignas(128) Run {
    std::atomic<uint64_t> tasks{0};  // the end in the high half, the next task in the low half
  };

  void dispatch(size_t count, const void* body, Call call);
  void take_tasks(int thread);
  void serve(int thread);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  // Read only by a thread that holds a task, and the job cannot end before that task does.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<uint64_t> jobs_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<size_t> unfinished_{0};
  alignas(128) Signal posted_;
  Signal finished_;
};

}  // namespace kvell
