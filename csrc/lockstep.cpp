#include "lockstep.hpp"

namespace gradwire {
namespace {

constexpr const char* kCollectiveNames[] = {"barrier",        "all_reduce", "broadcast",
                                            "reduce_scatter", "all_gather", "allocate"};

bool same(const Call& a, const Call& b) {
  return a.collective == b.collective && a.type == b.type && a.op == b.op && a.root == b.root &&
         a.count == b.count;
}

std::string describe(const Call& call, const Segment& segment) {
  std::string text = kCollectiveNames[static_cast<int>(call.collective)];
  if (call.collective == Collective::barrier) return text;
  text += "(" + std::to_string(call.count) + " x " + kTypeNames[static_cast<int>(call.type)];
  if (call.collective == Collective::all_reduce || call.collective == Collective::reduce_scatter)
    text += std::string(", ") + kOpNames[static_cast<int>(call.op)];
  if (call.collective == Collective::broadcast) text += ", from " + segment.name(call.root);
  return text + ")";
}

}  // namespace

void Lockstep::begin(const Call& call) {
  what_ = kCollectiveNames[static_cast<int>(call.collective)];
  segment_.header(segment_.rank).calls[(step_ + 1) & 1] = call;
  step();
  for (int r = 0; r < segment_.size; ++r) {
    if (same(call_of(r), call)) continue;
    throw Failure(Fault::mismatch, "the ranks disagree: " + segment_.name(segment_.rank) +
                                       " called " + describe(call, segment_) + " but " +
                                       segment_.name(r) + " called " +
                                       describe(call_of(r), segment_) +
                                       "; every rank must make the same calls in the same order");
  }
}

void Lockstep::publish(uint32_t mark) const {
  Header& own = segment_.header(segment_.rank);
  own.step.store(mark);
  Signal{own.step, own.step_sleepers}.wake();
}

bool Lockstep::wait_for_peers(double patience) {
  const uint32_t mark = 2 * step_ + 1;
  publish(mark);
  const auto start = Clock::now();
  for (int r = 0; r < segment_.size; ++r) {
    Header& peer = segment_.header(r);
    // A lost peer is left for the collective itself to report.
    watch_.until(
        {peer.step, peer.step_sleepers}, 2 * patience + 1, "a collective",
        [&] { return reached(r, mark) || Clock::now() - start >= Seconds(patience); }, [] {},
        [&] { return segment_.name(r); });
    if (!reached(r, mark)) return false;
  }
  return true;
}

void Lockstep::step() try {
  publish(2 * ++step_);
  for (int r = 0; r < segment_.size; ++r) {
    if (r == segment_.rank) continue;
    Header& peer = segment_.header(r);
    watch_.until(
        {peer.step, peer.step_sleepers}, watch_.timeout.load(std::memory_order_relaxed), what_,
        [&] { return arrived(r); }, [&] { check_peers(); }, [&] { return absent(); });
  }
} catch (...) {
  watch_.abandon(what_);
  throw;
}

void Lockstep::confirm() {
  std::atomic_thread_fence(std::memory_order_acquire);
  for (int r = 0; r < segment_.size; ++r)
    if (segment_.header(r).state.load(std::memory_order_acquire) == State::failed)
      watch_.fail(*watch_.loss(r, what_));
}

std::string Lockstep::absent() const {
  std::string names;
  for (int r = 0; r < segment_.size; ++r)
    if (!arrived(r)) names += (names.empty() ? "" : ", ") + segment_.name(r);
  return names.empty() ? "a rank that has only now arrived" : names;
}

void Lockstep::check_peers() {
  std::optional<Failure> cause;
  for (int r = 0; r < segment_.size; ++r) {
    if (r == segment_.rank) continue;
    auto loss = watch_.loss(r, what_);
    // A rank that gave up only passes on the news; one that died or left is the cause.
    if (loss && (!cause || segment_.header(r).state.load() != State::failed)) cause = loss;
  }
  if (!cause) return;
  // The peer may have left in good order, having seen the last rank arrive just before we do.
  for (int r = 0; r < segment_.size; ++r)
    if (!arrived(r)) watch_.fail(*cause);
}

}  // namespace gradwire
