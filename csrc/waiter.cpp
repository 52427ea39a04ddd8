// Implements the futex calls of waiter.hpp, and words the errors that end a wait.
#include "waiter.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstdio>

namespace gradwire {

void Futex::sleep(uint32_t seen) const {
  timespec limit{0, std::chrono::nanoseconds(kMaxSleep).count()};
  sleepers.fetch_add(1);
  if (word.load() == seen) syscall(SYS_futex, &word, FUTEX_WAIT, seen, &limit, nullptr, 0);
  sleepers.fetch_sub(1);
}

void Futex::wake_all() const { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

std::optional<Error> Waiter::peer_error(int r, const char* what) const {
  // The lock is tested before the state, so that a peer that records an error and then exits is not
  // reported as having died.
  bool alive = segment_.is_alive(r);
  const Header& peer = segment_.header(r);
  State state = peer.state.load(std::memory_order_acquire);
  if (state == State::open && alive) return std::nullopt;
  std::string who = std::string(what) + ": " + segment_.name(r);
  if (state == State::failed) return Error(peer.error_kind, who + " gave up (" + peer.reason + ")");
  if (state == State::closed) return Error(ErrorKind::rank, who + " has left the group");
  return Error(ErrorKind::rank, who + " died");
}

void Waiter::end_with(State state, const Error& error) {
  std::lock_guard lock(state_mutex_);
  Header& own = segment_.header(segment_.rank);
  if (own.state.load() != State::open) return;
  own.error_kind = error.kind;
  std::snprintf(own.reason, sizeof own.reason, "%s", error.what());
  own.state.store(state);
}

void Waiter::fail(const Error& error) {
  end_with(State::failed, error);
  throw error;
}

void Waiter::close() { end_with(State::closed, {ErrorKind::usage, "closed"}); }

void Waiter::fail_mid_collective(const char* what) {
  std::lock_guard lock(state_mutex_);
  Header& own = segment_.header(segment_.rank);
  if (own.state.load() == State::failed) return;
  own.error_kind = ErrorKind::rank;
  std::snprintf(own.reason, sizeof own.reason, "it closed the group during %s", what);
  own.state.store(State::failed);
}

void Waiter::poll_interrupt(const char* what) {
  try {
    interrupt_();
  } catch (...) {
    end_with(State::failed, {ErrorKind::rank, std::string(what) + " was interrupted"});
    throw;
  }
}

void Waiter::time_out(const char* what, double timeout, const std::string& late) {
  char seconds[32];
  std::snprintf(seconds, sizeof seconds, "%g", timeout);
  // A longer timeout is not advised: it cannot help ranks that wait for each other in two groups.
  fail({ErrorKind::timeout, std::string(what) + " waited " + seconds + " s for " + late +
                                "; after this timeout, check where that rank is, and that all "
                                "ranks make the same calls on the same groups in the same order"});
}

void Waiter::throw_if_failed() const {
  const Header& own = segment_.header(segment_.rank);
  if (own.state.load(std::memory_order_acquire) == State::failed)
    throw Error(own.error_kind, own.reason);
}

void Waiter::throw_not_open() const {
  const Header& own = segment_.header(segment_.rank);
  if (own.state.load() == State::closed) throw Error(ErrorKind::usage, "the group is closed");
  throw Error(own.error_kind, std::string("the group failed earlier (") + own.reason +
                                  "); make a new one");
}

}  // namespace gradwire
