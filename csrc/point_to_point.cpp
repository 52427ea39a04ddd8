// Implements the sends and receives that point_to_point.hpp describes.
#include "point_to_point.hpp"

#include <algorithm>
#include <cstring>
#include <new>

namespace gradwire {
namespace {

// Everything in a ring starts on a cache line, so an envelope never wraps round its end.
static_assert(sizeof(Envelope) <= kLine);

// Returns how many bytes to move next at `position` of a ring. A piece stops at the ring's end, and
// is at most a quarter of it, so that the sender can fill the ring while the receiver drains it.
size_t next_piece(size_t left, size_t room, uint64_t position, size_t capacity) {
  return std::min({left, room, capacity - position % capacity, round_up(capacity / 4, kLine)});
}

}  // namespace

std::shared_ptr<Request> PointToPoint::post(RequestKind kind, int peer, Envelope envelope,
                                            char* data, ReceiveOptions options) {
  auto request = std::make_shared<Request>(kind, peer, envelope, data, std::move(options));
  std::lock_guard lock(mutex_);
  waiter_.require_open();
  ++pending_;
  if (kind == RequestKind::send) {
    peers_[peer].sends.push_back(request);
    push(peer);
  } else {
    peers_[peer].receives.push_back(request);
    deliver_unexpected(peers_[peer]);
    pull(peer);
  }
  if (!request->done.load()) {
    if (!thread_.joinable()) thread_ = std::thread([this] { work_in_background(); });
    else if (parked_) unpark_.notify_one();
    else if (waiters_.load() == 0) notify(segment_.rank);
  }
  return request;
}

void PointToPoint::poll() {
  std::lock_guard lock(mutex_);
  waiter_.require_open();
  progress();
}

void PointToPoint::wait(Request& request, double timeout) {
  // Counts this thread as a waiter, so that the background thread leaves the work to it.
  struct Waiting {
    std::atomic<int>& count;
    explicit Waiting(std::atomic<int>& count) : count(count) { ++count; }
    ~Waiting() { --count; }
  } waiting(waiters_);
  const char* what = request.kind == RequestKind::send ? "send" : "recv";
  auto moved = [&] {
    std::lock_guard lock(mutex_);
    return progress() || request.done.load();
  };
  auto check = [&] {
    auto error = waiter_.peer_error(request.peer, what);
    // A lost peer is an error only once everything that it left in the ring has been read.
    if (error && !moved()) waiter_.fail(*error);
  };
  while (!request.done.load()) {
    waiter_.require_open();
    waiter_.wait_until(doorbell(segment_.rank), timeout, what, moved, check,
                 [&] { return segment_.name(request.peer); });
  }
  if (!request.mismatch.empty()) waiter_.fail({ErrorKind::mismatch, request.mismatch});
}

void PointToPoint::stop() {
  std::thread thread;
  {
    std::lock_guard lock(mutex_);
    stopped_ = true;
    thread = std::move(thread_);
  }
  unpark_.notify_one();
  notify(segment_.rank);
  if (thread.joinable()) thread.join();
}

// Moves messages while the user computes, or waits on another group. It first leaves a new request
// alone for 2 ms, since the user usually waits at once and then does the work with no thread
// switch.
void PointToPoint::work_in_background() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    parked_ = true;
    unpark_.wait(lock, [&] { return stopped_ || pending_ > 0; });
    parked_ = false;
    unpark_.wait_for(lock, std::chrono::milliseconds(2), [&] { return stopped_; });
    while (!stopped_ && pending_ > 0 && waiters_.load() == 0) {
      uint32_t seen = doorbell(segment_.rank).word.load();
      bool moved = progress();
      lock.unlock();
      if (moved) sched_yield();
      else doorbell(segment_.rank).sleep(seen);
      lock.lock();
    }
  }
}

void PointToPoint::notify(int r) const {
  doorbell(r).word.fetch_add(1);
  doorbell(r).wake();
}

// Moves what can be moved to and from every peer, and returns whether anything moved.
bool PointToPoint::progress() {
  // After a failure the users have their tensors back, so nothing may touch them.
  if (stopped_ || segment_.header(segment_.rank).state.load() != State::open) return false;
  bool moved = false;
  for (int r = 0; r < segment_.size && pending_ > 0; ++r)
    if (r != segment_.rank) moved |= push(r) | pull(r);
  return moved;
}

// Copies or adds the next `bytes` of a message into the tensor of `receive`.
void PointToPoint::receive_bytes(Request& receive, char* from, size_t bytes) const {
  char* to = receive.data + receive.moved;
  receive.moved += bytes;
  if (receive.kind != RequestKind::add)
    return kernels_.copy_for(receive.envelope.bytes())(to, from, bytes);
  const Type type = receive.envelope.type;
  char* const parts[] = {to, from};
  const size_t count = bytes / kTypeBytes[static_cast<int>(type)];
  kernels_.reduce(type, receive.options.op, {parts, 2, count, to, 0});
}

void PointToPoint::finish(Request& request) {
  --pending_;
  request.done.store(true);
}

// Writes queued sends into the ring to rank `to` until it is full. Returns whether anything moved.
bool PointToPoint::push(int to) {
  auto& sends = peers_[to].sends;
  if (sends.empty()) return false;
  Ring& ring = segment_.ring(segment_.rank, to);
  const size_t capacity = segment_.ring_bytes;
  const uint64_t start = ring.written.load(std::memory_order_relaxed);
  const uint64_t end = ring.read.load(std::memory_order_acquire) + capacity;
  uint64_t at = start;
  while (!sends.empty() && at < end) {
    Request& send = *sends.front();
    if (!send.envelope_sent) {
      std::memcpy(ring.data() + at % capacity, &send.envelope, sizeof(Envelope));
      at += kLine;
      send.envelope_sent = true;
    }
    size_t bytes = next_piece(send.envelope.bytes() - send.moved, end - at, at, capacity);
    peers_[to].copy_out(ring.data() + at % capacity, send.data + send.moved, bytes);
    send.moved += bytes;
    at += round_up(bytes, kLine);
    ring.written.store(at, std::memory_order_release);
    notify(to);
    if (send.moved == send.envelope.bytes()) {
      finish(send);
      sends.pop_front();
    }
  }
  return at != start;
}

// Reads the ring from rank `from` for as long as a receive is waiting or a message is partly read.
// Returns whether anything moved.
bool PointToPoint::pull(int from) {
  Peer& peer = peers_[from];
  pending_ -= peer.receives.drop_superseded();
  if (!peer.arriving && peer.receives.empty()) return false;
  Ring& ring = segment_.ring(from, segment_.rank);
  const size_t capacity = segment_.ring_bytes;
  const uint64_t start = ring.read.load(std::memory_order_relaxed);
  const uint64_t end = ring.written.load(std::memory_order_acquire);
  uint64_t at = start;
  while (at < end && (peer.arriving || !peer.receives.empty())) {
    if (!peer.arriving) {
      if (!match_message(from)) return true;
      at += kLine;
    }
    Request& receive = *peer.arriving;
    size_t bytes = next_piece(receive.envelope.bytes() - receive.moved, end - at, at, capacity);
    receive_bytes(receive, ring.data() + at % capacity, bytes);
    at += round_up(bytes, kLine);
    ring.read.store(at, std::memory_order_release);
    notify(from);
    if (receive.moved < receive.envelope.bytes()) continue;
    if (peer.arriving_unexpected) {
      peer.unexpected.back().complete = true;
      deliver_unexpected(peer);
    } else {
      finish(receive);
    }
    peer.arriving.reset();
  }
  return at != start;
}

// Chooses where the message at the head of the ring goes: to the oldest receive with its tag, or
// else to the heap. Returns false if that receive does not fit the message, or the heap does not.
bool PointToPoint::match_message(int from) {
  Peer& peer = peers_[from];
  Ring& ring = segment_.ring(from, segment_.rank);
  Envelope sent;
  std::memcpy(&sent, ring.data() + ring.read.load() % segment_.ring_bytes, sizeof sent);
  const auto receive = peer.receives.take(sent.tag);
  peer.arriving_unexpected = !receive;
  if (peer.arriving_unexpected) {
    // An exception on the background thread would end the whole process.
    std::unique_ptr<char[]> held(new (std::nothrow) char[sent.bytes()]);
    if (!held) {
      waiter_.abort({ErrorKind::rank, "there is no memory for an early message of " +
                                          sent.describe() + " from " + segment_.name(from) +
                                          "; post its receive sooner"});
      return false;
    }
    peer.unexpected.push_back({sent, std::move(held)});
    char* data = peer.unexpected.back().data.get();
    peer.arriving = std::make_shared<Request>(RequestKind::receive, from, sent, data);
    return true;
  }
  if (check_envelope(*receive, sent)) peer.arriving = receive;
  return peer.arriving != nullptr;
}

// Hands each complete unexpected message to the oldest receive with its tag, if there is one.
void PointToPoint::deliver_unexpected(Peer& peer) {
  auto message = peer.unexpected.begin();
  while (message != peer.unexpected.end() && message->complete) {
    const auto receive = peer.receives.take(message->envelope.tag);
    if (!receive) {
      ++message;
      continue;
    }
    if (check_envelope(*receive, message->envelope)) {
      receive_bytes(*receive, message->data.get(), message->envelope.bytes());
      finish(*receive);
    }
    message = peer.unexpected.erase(message);
  }
}

// Returns whether `receive` has the count and type that were sent. If not, it finishes the receive,
// which then throws when it is waited for.
bool PointToPoint::check_envelope(Request& receive, const Envelope& sent) {
  if (receive.accept(sent)) return true;
  receive.mismatch = "the ranks disagree: " + segment_.name(receive.peer) + " sent " +
                     sent.describe() + " with tag " + std::to_string(static_cast<int32_t>(sent.tag)) +
                     " but " + segment_.name(segment_.rank) + " expected " +
                     receive.envelope.describe();
  finish(receive);
  return false;
}

}  // namespace gradwire
