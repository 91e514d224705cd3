// The threads that share a kernel's work.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace mtplx {

using namespace std::chrono_literals;

// Each thread starts on its own contiguous share of the pieces, which keeps memory streaming, and
// then takes what the others have left. So a thread that has lost its core holds up one piece.
class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int id = 1; id < threads; id++) workers_.emplace_back([this, id] { serve(id); });
  }

  ~Pool() {
    stopping_ = true;
    job_number_++;
    job_number_.notify_all();
    for (auto& worker : workers_) worker.join();
  }

  int size() const { return shares_.size(); }

  // Calls body(piece) for each piece, on this thread too. One caller at a time. What a piece
  // throws, on any thread, is thrown here.
  template <class Body>
  void run(int pieces, const Body& body) {
    if (pieces <= 1 || size() == 1) {
      for (int piece = 0; piece < pieces; piece++) body(piece);
      return;
    }
    body_ = &body;
    call_ = [](const void* body, int piece) { (*static_cast<const Body*>(body))(piece); };
    for (int id = 0; id < size(); id++) {
      shares_[id].next.store(int64_t(pieces) * id / size(), std::memory_order_relaxed);
      shares_[id].end = int64_t(pieces) * (id + 1) / size();
    }
    open_ = true;
    job_number_++;
    job_number_.notify_all();
    drain(0);
    open_ = false;
    while (int busy = busy_) await_change(busy_, busy, 100us);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  struct alignas(64) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  // Spins, then yields, then sleeps: a thread that only spins starves the one that it waits for.
  static void await_change(std::atomic<int>& value, int old, std::chrono::microseconds patience) {
    const auto start = std::chrono::steady_clock::now();
    while (true) {
      for (int spin = 0; spin < 128; spin++) {
        if (value.load(std::memory_order_acquire) != old) return;
#ifdef __x86_64__
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
      }
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited > patience) return value.wait(old);
      if (waited > 20us) std::this_thread::yield();
    }
  }

  void drain(int id) {
    for (int step = 0; step < size(); step++) {
      Share& share = shares_[(id + step) % size()];
      try {
        for (int piece; (piece = share.next++) < share.end;) call_(body_, piece);
      } catch (...) {
        std::lock_guard lock(failing_);
        failure_ = std::current_exception();
      }
    }
  }

  void serve(int id) {
    for (int seen = 0; !stopping_;) {
      await_change(job_number_, seen, 1500us);  // long enough for Python's part of a round
      seen = job_number_;
      busy_++;
      if (open_) drain(id);
      if (--busy_ == 0) busy_.notify_one();
    }
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* body_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  std::atomic<int> job_number_{0}, busy_{0};
  std::mutex failing_;
  std::exception_ptr failure_;
  std::atomic<bool> open_{false}, stopping_{false};
};

}  // namespace mtplx
