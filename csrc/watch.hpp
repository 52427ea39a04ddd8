// Waiting, and everything that ends a wait early: a deadline, a lost peer, Ctrl-C, a close.
#pragma once

#include <sched.h>

#include <chrono>
#include <mutex>
#include <optional>

#include "segment.hpp"

namespace gradwire {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// A word that changes when there is news, and the number of threads asleep on it.
struct Signal {
  std::atomic<uint32_t>& word;
  std::atomic<uint32_t>& sleepers;

  // Call after changing the word with sequential consistency. Then either this sees the
  // sleeper or the sleeper sees the change.
  void wake() const {
    if (sleepers.load()) wake_all();
  }
  // Sleeps for at most `kNap`, unless the word has moved on from `seen`.
  void nap(uint32_t seen) const;

  static constexpr std::chrono::milliseconds kNap{50};

 private:
  void wake_all() const;
};

class Watch {
 public:
  // `interrupt` throws if the user has asked to stop.
  Watch(const Segment& segment, void (*interrupt)(), double timeout)
      : timeout(timeout), segment_(segment), interrupt_(interrupt) {}

  // Of one step of a collective, in seconds.
  std::atomic<double> timeout;
  // Set while the waiting thread works in the background of one that computes.
  std::atomic<bool> beside_compute{false};

  // Returns once `ready()`. `check()` runs between naps and throws to give up;
  // `late()` names the ranks at fault when `timeout` has passed.
  template <class Ready, class Check, class Late>
  void until(Signal signal, double timeout, const char* what, Ready ready, Check check,
             Late late) {
    for (int i = 0; i < kSpins; ++i) {
      if (ready()) return;
      relax();
    }
    // Yielding hands the core to a peer that shares it, and costs little where none does.
    // A computing thread would keep it for a whole time slice, though, at every chunk.
    const bool yields = !beside_compute.load(std::memory_order_relaxed);
    for (auto end = Clock::now() + (yields ? kYieldFor : kSpinFor); Clock::now() < end;) {
      if (ready()) return;
      yields ? void(sched_yield()) : relax();
    }
    for (Seconds waited{0};;) {
      auto start = Clock::now();
      uint32_t seen = signal.word.load();
      if (ready()) return;
      signal.nap(seen);
      if (ready()) return;
      // Time in which this process was itself stopped is not held against a peer.
      waited += std::min<Seconds>(Clock::now() - start, 4 * Signal::kNap);
      throw_if_given_up();
      require_open();
      poll_interrupt(what);
      check();
      if (waited.count() >= timeout) time_out(what, timeout, late());
    }
  }

  // Why rank `r` will take no further part, if so.
  std::optional<Failure> loss(int r, const char* what) const;
  // Throws the failure that ended this rank's part, if any has.
  void require_open() const {
    if (segment_.header(segment_.rank).state.load(std::memory_order_acquire) != State::open)
      throw_ended();
  }
  // Ends this rank's part, tells the peers why, and throws.
  [[noreturn]] void fail(const Failure& failure);
  // Ends this rank's part from any thread. A wait under way throws `failure` after its next nap.
  void abort(const Failure& failure) { end(State::failed, failure); }
  void close();
  // A close that cuts a collective short is a failure: the peers may still be reading.
  void abandon(const char* what);

 private:
  static constexpr int kSpins = 48;
  static constexpr std::chrono::microseconds kYieldFor{500}, kSpinFor{50};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  void end(State state, const Failure& failure);
  void poll_interrupt(const char* what);
  [[noreturn]] void time_out(const char* what, double timeout, const std::string& late);
  void throw_if_given_up() const;
  [[noreturn]] void throw_ended() const;

  const Segment& segment_;
  void (*interrupt_)();
  std::mutex ending_;
};

}  // namespace gradwire
