#include "mailbox.hpp"

#include <algorithm>
#include <cstring>

namespace gradwire {
namespace {

// Everything in a ring starts on a cache line, so an envelope never wraps round its end.
static_assert(sizeof(Envelope) <= kLine);

// Published in quarters, a ring is filled and drained at the same time.
size_t next_piece(size_t left, size_t room, uint64_t position, size_t ring_bytes) {
  return std::min({left, room, ring_bytes - position % ring_bytes, round_up(ring_bytes / 4, kLine)});
}

std::string describe(const Envelope& envelope) {
  return std::to_string(envelope.count) + " x " + kTypeNames[static_cast<int>(envelope.type)];
}

}  // namespace

std::shared_ptr<Request> Mailbox::post(Motion motion, int peer, Envelope envelope, char* data) {
  auto request = std::make_shared<Request>(motion, peer, envelope, data);
  std::lock_guard lock(mutex_);
  watch_.require_open();
  ++pending_;
  if (motion == Motion::send) {
    peers_[peer].sends.push_back(request);
    push(peer);
  } else {
    peers_[peer].receives.push_back(request);
    deliver_early(peers_[peer]);
    pull(peer);
  }
  if (!request->done.load()) {
    if (!helper_.joinable()) helper_ = std::thread([this] { work_in_background(); });
    else if (parked_) unpark_.notify_one();
    else if (waiters_.load() == 0) ring_bell(segment_.rank);
  }
  return request;
}

void Mailbox::wait(Request& request, double timeout) {
  struct Waiting {
    std::atomic<int>& count;
    explicit Waiting(std::atomic<int>& count) : count(count) { ++count; }
    ~Waiting() { --count; }
  } waiting(waiters_);
  const char* what = request.motion == Motion::send ? "send" : "recv";
  auto moved = [&] {
    std::lock_guard lock(mutex_);
    return progress() || request.done.load();
  };
  auto check = [&] {
    auto loss = watch_.loss(request.peer, what);
    // What the peer put in the ring before it left still counts.
    if (loss && !moved()) watch_.fail(*loss);
  };
  while (!request.done.load()) {
    watch_.require_open();
    watch_.until(bell(segment_.rank), timeout, what, moved, check,
                 [&] { return segment_.name(request.peer); });
  }
  if (!request.mismatch.empty()) watch_.fail({Fault::mismatch, request.mismatch});
}

void Mailbox::stop() {
  std::thread helper;
  {
    std::lock_guard lock(mutex_);
    stopped_ = true;
    helper = std::move(helper_);
  }
  unpark_.notify_one();
  ring_bell(segment_.rank);
  if (helper.joinable()) helper.join();
}

// Moves messages while the user computes, or waits on another group. It leaves a message alone
// for a moment first, since the user usually waits at once and does the work with no switch.
void Mailbox::work_in_background() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    parked_ = true;
    unpark_.wait(lock, [&] { return stopped_ || pending_ > 0; });
    parked_ = false;
    unpark_.wait_for(lock, std::chrono::milliseconds(2), [&] { return stopped_; });
    while (!stopped_ && pending_ > 0 && waiters_.load() == 0) {
      uint32_t seen = bell(segment_.rank).word.load();
      bool moved = progress();
      lock.unlock();
      if (moved) sched_yield();
      else bell(segment_.rank).nap(seen);
      lock.lock();
    }
  }
}

void Mailbox::ring_bell(int r) const {
  bell(r).word.fetch_add(1);
  bell(r).wake();
}

bool Mailbox::progress() {
  // After a failure the users have their tensors back, so nothing may touch them.
  if (stopped_ || segment_.header(segment_.rank).state.load() != State::open) return false;
  bool moved = false;
  for (int r = 0; r < segment_.size && pending_ > 0; ++r)
    if (r != segment_.rank) moved |= push(r) | pull(r);
  return moved;
}

void Mailbox::absorb(Request& receive, char* from, size_t bytes) const {
  char* to = receive.data + receive.moved;
  receive.moved += bytes;
  if (receive.motion != Motion::add) return kernels_.copy(to, from, bytes);
  const Type type = receive.envelope.type;
  char* const parts[] = {to, from};
  kernels_.reduce(type, Op::sum, {parts, 2, bytes / kTypeBytes[static_cast<int>(type)], to, 0});
}

void Mailbox::finish(Request& request) {
  --pending_;
  request.done.store(true);
}

bool Mailbox::push(int to) {
  auto& sends = peers_[to].sends;
  if (sends.empty()) return false;
  Ring& ring = segment_.ring(segment_.rank, to);
  const size_t capacity = segment_.ring_bytes;
  const uint64_t start = ring.written.load(std::memory_order_relaxed);
  const uint64_t end = ring.read.load(std::memory_order_acquire) + capacity;
  uint64_t at = start;
  while (!sends.empty() && at < end) {
    Request& send = *sends.front();
    if (!send.announced) {
      std::memcpy(ring.data() + at % capacity, &send.envelope, sizeof(Envelope));
      at += kLine;
      send.announced = true;
    }
    size_t bytes = next_piece(send.envelope.bytes() - send.moved, end - at, at, capacity);
    kernels_.copy(ring.data() + at % capacity, send.data + send.moved, bytes);
    send.moved += bytes;
    at += round_up(bytes, kLine);
    ring.written.store(at, std::memory_order_release);
    ring_bell(to);
    if (send.moved == send.envelope.bytes()) {
      finish(send);
      sends.pop_front();
    }
  }
  return at != start;
}

bool Mailbox::pull(int from) {
  Peer& peer = peers_[from];
  if (!peer.arriving && peer.receives.empty()) return false;
  Ring& ring = segment_.ring(from, segment_.rank);
  const size_t capacity = segment_.ring_bytes;
  const uint64_t start = ring.read.load(std::memory_order_relaxed);
  const uint64_t end = ring.written.load(std::memory_order_acquire);
  uint64_t at = start;
  while (at < end && (peer.arriving || !peer.receives.empty())) {
    if (!peer.arriving) {
      if (!open_message(from)) return true;
      at += kLine;
    }
    Request& receive = *peer.arriving;
    size_t bytes = next_piece(receive.envelope.bytes() - receive.moved, end - at, at, capacity);
    absorb(receive, ring.data() + at % capacity, bytes);
    at += round_up(bytes, kLine);
    ring.read.store(at, std::memory_order_release);
    ring_bell(from);
    if (receive.moved < receive.envelope.bytes()) continue;
    if (peer.arriving_early) {
      peer.early.back().whole = true;
      deliver_early(peer);
    } else {
      finish(receive);
    }
    peer.arriving.reset();
  }
  return at != start;
}

// Finds a home for the message at the head of the ring. False if its receive does not fit it.
bool Mailbox::open_message(int from) {
  Peer& peer = peers_[from];
  Ring& ring = segment_.ring(from, segment_.rank);
  Envelope sent;
  std::memcpy(&sent, ring.data() + ring.read.load() % segment_.ring_bytes, sizeof sent);
  auto match = std::find_if(peer.receives.begin(), peer.receives.end(),
                            [&](auto& receive) { return receive->envelope.tag == sent.tag; });
  peer.arriving_early = match == peer.receives.end();
  if (peer.arriving_early) {
    peer.early.push_back({sent, std::unique_ptr<char[]>(new char[sent.bytes()])});
    peer.arriving =
        std::make_shared<Request>(Motion::receive, from, sent, peer.early.back().data.get());
    return true;
  }
  auto receive = *match;
  peer.receives.erase(match);
  if (accepts(*receive, sent)) peer.arriving = receive;
  return peer.arriving != nullptr;
}

void Mailbox::deliver_early(Peer& peer) {
  for (auto message = peer.early.begin(); message != peer.early.end() && message->whole;) {
    auto match = std::find_if(peer.receives.begin(), peer.receives.end(), [&](auto& receive) {
      return receive->envelope.tag == message->envelope.tag;
    });
    if (match == peer.receives.end()) {
      ++message;
      continue;
    }
    if (accepts(**match, message->envelope)) {
      absorb(**match, message->data.get(), message->envelope.bytes());
      finish(**match);
    }
    peer.receives.erase(match);
    message = peer.early.erase(message);
  }
}

// A receive that does not fit its message is finished, and throws when it is waited for.
bool Mailbox::accepts(Request& receive, const Envelope& sent) {
  if (receive.envelope.count == sent.count && receive.envelope.type == sent.type) return true;
  receive.mismatch = "the ranks disagree: " + segment_.name(receive.peer) + " sent " +
                     describe(sent) + " with tag " + std::to_string(sent.tag) + " but " +
                     segment_.name(segment_.rank) + " expected " + describe(receive.envelope);
  finish(receive);
  return false;
}

}  // namespace gradwire
