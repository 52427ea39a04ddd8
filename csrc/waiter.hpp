// Waits for other ranks, and handles everything that ends a wait early: a timeout, a lost peer,
// Ctrl-C, and a close or abort from another thread.
#pragma once

#include <sched.h>

#include <chrono>
#include <mutex>
#include <optional>

#include "segment.hpp"

namespace gradwire {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Lets threads of any rank sleep until a word in shared memory changes. It counts the sleepers, so
// that `wake` makes no system call when there are none.
struct Futex {
  std::atomic<uint32_t>& word;
  std::atomic<uint32_t>& sleepers;

  // Wakes every sleeper. Call it after changing the word with sequential consistency: then either
  // this sees the sleeper, or the sleeper sees the change.
  void wake() const {
    if (sleepers.load()) wake_all();
  }
  // Sleeps for at most `kMaxSleep`, unless the word already differs from `seen`.
  void sleep(uint32_t seen) const;

  static constexpr std::chrono::milliseconds kMaxSleep{50};

 private:
  void wake_all() const;
};

// Runs every wait of one rank, and records in the rank's header when and why it leaves the group.
//
// In all methods, `what` is the name of the operation, for error messages.
class Waiter {
 public:
  // `interrupt` is called during long waits, and must throw if the user has asked to stop.
  Waiter(const Segment& segment, void (*interrupt)(), double timeout)
      : timeout(timeout), segment_(segment), interrupt_(interrupt) {}

  // The longest that one step of a collective may wait, in seconds.
  std::atomic<double> timeout;
  // Whether the waiting thread works in the background of another thread that computes.
  std::atomic<bool> in_background{false};

  // Blocks until `ready()` is true. It spins, then yields the core, and then sleeps on `futex`.
  // After each sleep it calls `check()`, which may throw to end the wait. Once `timeout` seconds
  // have passed it fails the group, and `late()` names the ranks that it was waiting for.
  template <class Ready, class Check, class Late>
  void wait_until(Futex futex, double timeout, const char* what, Ready ready, Check check,
                  Late late) {
    for (int i = 0; i < kSpins; ++i) {
      if (ready()) return;
      cpu_relax();
    }
    // Yielding hands the core to a peer that shares it, and costs little where none does. A
    // background thread spins instead, because the computing thread would keep the core for a whole
    // time slice at every chunk.
    const bool yields = !in_background.load(std::memory_order_relaxed);
    for (auto end = Clock::now() + (yields ? kYieldFor : kSpinFor); Clock::now() < end;) {
      if (ready()) return;
      yields ? void(sched_yield()) : cpu_relax();
    }
    for (Seconds waited{0};;) {
      auto start = Clock::now();
      uint32_t seen = futex.word.load();
      if (ready()) return;
      futex.sleep(seen);
      if (ready()) return;
      // The cap keeps time in which this process was itself stopped from counting against a peer.
      waited += std::min<Seconds>(Clock::now() - start, 4 * Futex::kMaxSleep);
      throw_if_failed();
      require_open();
      poll_interrupt(what);
      check();
      if (waited.count() >= timeout) time_out(what, timeout, late());
    }
  }

  // Returns the error to report if rank `r` has failed, closed the group or died.
  std::optional<Error> peer_error(int r, const char* what) const;
  // Throws if this rank has failed or closed the group.
  void require_open() const {
    if (segment_.header(segment_.rank).state.load(std::memory_order_acquire) != State::open)
      throw_not_open();
  }
  // Marks this rank as failed, which tells the peers why, and throws `error`.
  [[noreturn]] void fail(const Error& error);
  // Marks this rank as failed, from any thread. A wait in progress throws `error` after its next
  // sleep.
  void abort(const Error& error) { end_with(State::failed, error); }
  // Marks this rank as having left the group in good order, unless it has already failed.
  void close();
  // Marks this rank as failed even if it has closed the group. A close that cuts a collective short
  // is a failure, because the peers may still be reading.
  void fail_mid_collective(const char* what);

 private:
  static constexpr int kSpins = 48;
  static constexpr std::chrono::microseconds kYieldFor{500}, kSpinFor{50};

  // Tells the processor that this is a spin loop.
  static void cpu_relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  // Publishes this rank's final state and the reason for it. Only the first call has an effect.
  void end_with(State state, const Error& error);
  // Fails the group and rethrows if the user has asked to stop.
  void poll_interrupt(const char* what);
  [[noreturn]] void time_out(const char* what, double timeout, const std::string& late);
  // Throws the recorded error, word for word, if another thread has marked this rank as failed.
  void throw_if_failed() const;
  // Throws the error for a call on a group that is closed or failed earlier.
  [[noreturn]] void throw_not_open() const;

  const Segment& segment_;
  void (*interrupt_)();
  std::mutex state_mutex_;
};

}  // namespace gradwire
