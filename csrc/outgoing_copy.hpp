// Copies a long tensor into shared memory, by whichever kind of store is faster just now.
//
// Where two cores share a cache, ordinary stores are up to twice as fast as those that bypass it.
// Where they do not, as on AMD's processors with several dies, it is the other way round. A virtual
// machine hides which holds, and its cores move, so both kinds are timed again and again.
#pragma once

#include <algorithm>
#include <chrono>

#include "kernels.hpp"

namespace gradwire {

// Copies the pieces that one rank writes for its peers. Only one thread may call it at a time.
class OutgoingCopy {
 public:
  explicit OutgoingCopy(const Kernels& kernels) : kernels_(kernels) {}

  void operator()(char* to, const char* from, size_t bytes) {
    if (bytes < kShortBytes) return kernels_.copy(to, from, bytes);
    if (position_ >= kPeriodBytes) position_ = 0, fastest_[0] = fastest_[1] = kUntimed;
    // A period opens with a trial of each kind, and the faster one does the rest.
    const size_t trial = position_ / kTrialBytes;
    const bool streams = trial < 2 ? trial == 1 : fastest_[0] > kAdvantage * fastest_[1];
    // The first half of a trial still meets the cache lines as the other kind has left them.
    const bool is_timed = trial < 2 && position_ % kTrialBytes >= kTrialBytes / 2;
    position_ += bytes;
    const auto start = is_timed ? Clock::now() : Clock::time_point();
    (streams ? kernels_.stream : kernels_.copy)(to, from, bytes);
    if (!is_timed) return;
    const double per_byte = std::chrono::duration<double>(Clock::now() - start).count() / bytes;
    fastest_[trial] = std::min(fastest_[trial], per_byte);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr size_t kShortBytes = 32 << 10, kTrialBytes = 1 << 20, kPeriodBytes = 32 << 20;
  // Data that bypasses the cache costs its reader more, so those stores must win by this factor.
  static constexpr double kAdvantage = 1.5;
  static constexpr double kUntimed = 1;

  const Kernels& kernels_;
  size_t position_ = 0;
  // The fewest seconds per byte in this period, with ordinary stores and with the other kind.
  double fastest_[2] = {kUntimed, kUntimed};
};

}  // namespace gradwire
