// Synchronises the ranks during a collective. It is the only synchronisation that collectives use.
//
// Terms: a step is a barrier. Every rank takes the same steps, which are numbered from 1. A rank
// writes its slot for step k, takes step k, and then reads its peers' slots for step k.
//
// Invariant: a fast rank never overwrites a slot that a slow rank is still reading. A rank's two
// slots alternate, so it next writes the slot of step k after step k + 1, and no rank takes step k
// + 1 before it has finished reading.
#pragma once

#include "waiter.hpp"

namespace gradwire {

// Takes one rank through the numbered steps, and checks that all ranks call the same collective.
class StepBarrier {
 public:
  StepBarrier(const Segment& segment, Waiter& waiter) : segment_(segment), waiter_(waiter) {}

  // Takes the first step of a collective, and compares `call` with the peers' calls. If they
  // differ, every rank throws, and the group stays usable.
  void begin(const Call& call);
  // Takes the next step: publishes this rank's arrival, and waits for that of every peer.
  void step();
  // Announces that this rank is about to call a collective, and returns whether all ranks have
  // announced or begun it within `seconds`. If so, the collective can finish without waiting for
  // any user code.
  bool wait_for_peers(double seconds);
  // Throws if a peer has failed. That peer's caller has its buffer back and may have changed it, so
  // what was read from it cannot be trusted.
  void throw_if_peer_failed();

  // Returns the slot that this rank fills for the next step.
  char* outgoing() const { return segment_.slot(segment_.rank, step_ + 1); }
  // Returns the slot that rank `r` filled for the latest step.
  char* incoming(int r) const { return segment_.slot(r, step_); }
  // Returns what rank `r` called. It is valid between `begin` and the next step.
  const Call& call_of(int r) const { return segment_.header(r).calls[step_ & 1]; }

 private:
  // Stores `mark` as this rank's `Header::step`, and wakes the peers that sleep on it.
  void publish(uint32_t mark) const;
  // Returns whether rank `r` has published `mark` or a later one. The counter may wrap around.
  bool reached(int r, uint32_t mark) const {
    uint32_t theirs = segment_.header(r).step.load(std::memory_order_acquire);
    return static_cast<int32_t>(theirs - mark) >= 0;
  }
  bool arrived(int r) const { return reached(r, 2 * step_); }
  // Returns the names of the ranks that have not arrived at the current step.
  std::string late_ranks() const;
  // Fails the group if a peer is lost while the current step is incomplete.
  void check_peers();

  const Segment& segment_;
  Waiter& waiter_;
  uint32_t step_ = 0;
  const char* what_ = "";
};

}  // namespace gradwire
