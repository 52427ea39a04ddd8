#include "watch.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstdio>

namespace gradwire {

void Signal::nap(uint32_t seen) const {
  timespec limit{0, std::chrono::nanoseconds(kNap).count()};
  sleepers.fetch_add(1);
  if (word.load() == seen) syscall(SYS_futex, &word, FUTEX_WAIT, seen, &limit, nullptr, 0);
  sleepers.fetch_sub(1);
}

void Signal::wake_all() const { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

std::optional<Failure> Watch::loss(int r, const char* what) const {
  // Life is tested first: a peer that says why and then exits must not pass for killed.
  bool alive = segment_.alive(r);
  const Header& peer = segment_.header(r);
  State state = peer.state.load(std::memory_order_acquire);
  if (state == State::open && alive) return std::nullopt;
  std::string subject = std::string(what) + ": " + segment_.name(r);
  if (state == State::failed) return Failure(peer.fault, subject + " gave up (" + peer.reason + ")");
  if (state == State::closed) return Failure(Fault::rank, subject + " has left the group");
  return Failure(Fault::rank, subject + " died");
}

void Watch::end(State state, const Failure& failure) {
  std::lock_guard lock(ending_);
  Header& own = segment_.header(segment_.rank);
  if (own.state.load() != State::open) return;
  own.fault = failure.fault;
  std::snprintf(own.reason, sizeof own.reason, "%s", failure.what());
  own.state.store(state);
}

void Watch::fail(const Failure& failure) {
  end(State::failed, failure);
  throw failure;
}

void Watch::close() { end(State::closed, {Fault::usage, "closed"}); }

void Watch::abandon(const char* what) {
  std::lock_guard lock(ending_);
  Header& own = segment_.header(segment_.rank);
  if (own.state.load() == State::failed) return;
  own.fault = Fault::rank;
  std::snprintf(own.reason, sizeof own.reason, "it closed the group during %s", what);
  own.state.store(State::failed);
}

void Watch::poll_interrupt(const char* what) {
  try {
    interrupt_();
  } catch (...) {
    end(State::failed, {Fault::rank, std::string(what) + " was interrupted"});
    throw;
  }
}

void Watch::time_out(const char* what, double timeout, const std::string& late) {
  char seconds[32];
  std::snprintf(seconds, sizeof seconds, "%g", timeout);
  // A longer timeout is not advised: it cannot help ranks that wait for each other in two groups.
  fail({Fault::timeout, std::string(what) + " waited " + seconds + " s for " + late +
                            "; after this timeout, check where that rank is, and that all ranks "
                            "make the same calls on the same groups in the same order"});
}

void Watch::throw_if_given_up() const {
  const Header& own = segment_.header(segment_.rank);
  if (own.state.load(std::memory_order_acquire) == State::failed)
    throw Failure(own.fault, own.reason);
}

void Watch::throw_ended() const {
  const Header& own = segment_.header(segment_.rank);
  if (own.state.load() == State::closed) throw Failure(Fault::usage, "the group is closed");
  throw Failure(own.fault, std::string("the group failed earlier (") + own.reason +
                               "); make a new one");
}

}  // namespace gradwire
