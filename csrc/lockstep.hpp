// The one synchronisation that collectives use: every rank takes the same numbered steps.
//
// A rank writes its slot for step k, takes step k, and reads the others' slots for step k.
// Slots alternate, so it next writes that slot after step k + 1, which no rank takes before it
// has finished reading. A fast rank therefore never overwrites what a slow one still reads.
#pragma once

#include "watch.hpp"

namespace gradwire {

class Lockstep {
 public:
  Lockstep(const Segment& segment, Watch& watch) : segment_(segment), watch_(watch) {}

  // The first step of a collective. If the ranks disagree on the call, all of them throw, and
  // the group stays usable.
  void begin(const Call& call);
  void step();
  // Says that this rank's next collective is on its way. True if all ranks have said so, or begun
  // it, within `patience` seconds: it can then finish without anything more from their users.
  bool wait_for_peers(double patience);
  // Throws if a peer gave up. Its user has its buffer back then, and may have changed it.
  void confirm();

  char* outgoing() const { return segment_.slot(segment_.rank, step_ + 1); }
  char* incoming(int r) const { return segment_.slot(r, step_); }
  // Valid between begin() and the next step.
  const Call& call_of(int r) const { return segment_.header(r).calls[step_ & 1]; }

 private:
  void publish(uint32_t mark) const;
  bool reached(int r, uint32_t mark) const {
    uint32_t theirs = segment_.header(r).step.load(std::memory_order_acquire);
    return static_cast<int32_t>(theirs - mark) >= 0;
  }
  bool arrived(int r) const { return reached(r, 2 * step_); }
  std::string absent() const;
  void check_peers();

  const Segment& segment_;
  Watch& watch_;
  uint32_t step_ = 0;
  const char* what_ = "";
};

}  // namespace gradwire
