// Implements the steps that step_barrier.hpp describes.
#include "step_barrier.hpp"

namespace gradwire {
namespace {

// Returns whether two ranks made the same call. Their tensors may lie in different buffers.
bool same_call(const Call& a, const Call& b) {
  return a.collective == b.collective && a.type == b.type && a.op == b.op && a.root == b.root &&
         a.count == b.count;
}

// Formats a call for an error message, such as "all_reduce(8 x float32, sum)".
std::string describe(const Call& call, const Segment& segment) {
  const auto is = [&](auto... kinds) { return ((call.collective == kinds) || ...); };
  using C = Collective;
  std::string text = kCollectiveNames[static_cast<int>(call.collective)];
  if (is(C::barrier)) return text;
  // These three have a count for each peer, which `Collectives::all_to_all` compares.
  text += is(C::all_to_all, C::gather, C::scatter) ? "(" : "(" + std::to_string(call.count) + " x ";
  text += kTypeNames[static_cast<int>(call.type)];
  if (is(C::all_reduce, C::reduce_scatter, C::reduce))
    text += std::string(", ") + kOpNames[static_cast<int>(call.op)];
  if (is(C::broadcast, C::scatter)) text += ", from " + segment.name(call.root);
  if (is(C::reduce, C::gather)) text += ", to " + segment.name(call.root);
  return text + ")";
}

}  // namespace

void StepBarrier::begin(const Call& call) {
  what_ = kCollectiveNames[static_cast<int>(call.collective)];
  segment_.header(segment_.rank).calls[(step_ + 1) & 1] = call;
  step();
  for (int r = 0; r < segment_.size; ++r) {
    if (same_call(call_of(r), call)) continue;
    throw Error(ErrorKind::mismatch,
                "the ranks disagree: " + segment_.name(segment_.rank) + " called " +
                    describe(call, segment_) + " but " + segment_.name(r) + " called " +
                    describe(call_of(r), segment_) +
                    "; every rank must make the same calls in the same order");
  }
}

void StepBarrier::publish(uint32_t mark) const {
  Header& own = segment_.header(segment_.rank);
  own.step.store(mark);
  Futex{own.step, own.step_sleepers}.wake();
}

bool StepBarrier::wait_for_peers(double seconds) {
  const uint32_t mark = 2 * step_ + 1;
  publish(mark);
  const auto start = Clock::now();
  for (int r = 0; r < segment_.size; ++r) {
    Header& peer = segment_.header(r);
    // A lost peer is left for the collective itself to report.
    waiter_.wait_until(
        {peer.step, peer.step_sleepers}, 2 * seconds + 1, "a collective",
        [&] { return reached(r, mark) || Clock::now() - start >= Seconds(seconds); }, [] {},
        [&] { return segment_.name(r); });
    if (!reached(r, mark)) return false;
  }
  return true;
}

void StepBarrier::step() try {
  publish(2 * ++step_);
  for (int r = 0; r < segment_.size; ++r) {
    if (r == segment_.rank) continue;
    Header& peer = segment_.header(r);
    waiter_.wait_until(
        {peer.step, peer.step_sleepers}, waiter_.timeout.load(std::memory_order_relaxed), what_,
        [&] { return arrived(r); }, [&] { check_peers(); }, [&] { return late_ranks(); });
  }
} catch (...) {
  waiter_.fail_mid_collective(what_);
  throw;
}

void StepBarrier::throw_if_peer_failed() {
  std::atomic_thread_fence(std::memory_order_acquire);
  for (int r = 0; r < segment_.size; ++r)
    if (segment_.header(r).state.load(std::memory_order_acquire) == State::failed)
      waiter_.fail(*waiter_.peer_error(r, what_));
}

std::string StepBarrier::late_ranks() const {
  std::string names;
  for (int r = 0; r < segment_.size; ++r)
    if (!arrived(r)) names += (names.empty() ? "" : ", ") + segment_.name(r);
  return names.empty() ? "a rank that has only now arrived" : names;
}

void StepBarrier::check_peers() {
  std::optional<Error> cause;
  for (int r = 0; r < segment_.size; ++r) {
    if (r == segment_.rank) continue;
    auto error = waiter_.peer_error(r, what_);
    // A rank that died or left is reported in preference to one that failed, since the latter may
    // only be passing that error on.
    if (error && (!cause || segment_.header(r).state.load() != State::failed)) cause = error;
  }
  if (!cause) return;
  // A peer that saw the last rank arrive just before this rank does may have left in good order,
  // so its loss is an error only if some rank is still missing.
  for (int r = 0; r < segment_.size; ++r)
    if (!arrived(r)) waiter_.fail(*cause);
}

}  // namespace gradwire
