// Implements tcp_mesh.hpp on sockets that never block, and words the errors that end a wait.
#include "tcp_mesh.hpp"

#include <linux/sockios.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>

namespace gradwire {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(TcpHeader) == 24);
constexpr uint32_t kMagic = 0x31575247;
constexpr uint64_t kMostElements = uint64_t{1} << 44;
// One turn moves at most this much each way, so that sending and receiving alternate. What is to be
// added comes in shorter turns, so that it is still in the cache.
constexpr size_t kTurnBytes = 1024 * 1024, kAddBytes = 256 * 1024;
// How long a wait keeps trying before it sleeps. Waking from `poll` takes longer than a short
// message does.
constexpr std::chrono::microseconds kTryFor{200};
constexpr std::chrono::milliseconds kMaxSleep{50}, kLingerFor{5000};

size_t width_of(Type type) { return kTypeBytes[static_cast<int>(type)]; }

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

std::optional<Envelope> parse_header(const TcpHeader& header) {
  if (header.magic != kMagic || header.type >= std::size(kTypeBytes) || header.count > kMostElements)
    return std::nullopt;
  return Envelope{header.tag, header.count, Type(header.type)};
}

TcpMesh::TcpMesh(int rank, const std::vector<int>& sockets, std::vector<std::string> names,
                 std::vector<std::string> hosts, const Kernels& kernels, void (*interrupt)())
    : rank(rank), size(static_cast<int>(sockets.size())), kernels(kernels),
      names_(std::move(names)), hosts_(std::move(hosts)), interrupt_(interrupt),
      peers_(sockets.size()), addend_(new char[kAddBytes]),
      wakeup_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  for (int r = 0; r < size; ++r)
    if ((peers_[r].socket = sockets[r]) >= 0) connected_.push_back(r);
  if (wakeup_ >= 0) return;
  close();
  throw Error(ErrorKind::memory, "this process has too many open files; raise ulimit -n");
}

TcpMesh::~TcpMesh() {
  close();
  ::close(wakeup_);
}

TcpMesh::Foreground::~Foreground() {
  if (--mesh_.foreground_ || !mesh_.pending_) return;
  Lock lock = mesh_.lock_ahead_of_progress();
  mesh_.has_work_.notify_one();
}

// Takes the mutex, which a thread that is moving data would otherwise keep taking back.
TcpMesh::Lock TcpMesh::lock_ahead_of_progress() {
  ++locking_;
  Lock lock(mutex_);
  --locking_;
  return lock;
}

void TcpMesh::let_others_lock(Lock& lock) {
  if (!locking_) return;
  lock.unlock();
  sched_yield();
  lock.lock();
}

std::shared_ptr<Request> TcpMesh::post(RequestKind kind, int to, Envelope envelope, char* data,
                                       ReceiveOptions options) {
  auto request = std::make_shared<Request>(kind, to, envelope, data, std::move(options));
  Lock lock = lock_ahead_of_progress();
  if (ended_) throw *ended_;
  if (to < 0 || to >= size || peers_[to].socket < 0)
    throw Error(ErrorKind::usage, "there is no connection to " + rank_name(to));
  Peer& peer = peers_[to];
  ++pending_;
  if (kind == RequestKind::send) {
    peer.sends.push_back(request);
    if (peer.sends.size() == 1) push(peer);
  } else if (!deliver_unexpected(*request)) {
    peer.receives.push_back(request);
    // A receive from any rank is fair only if a waiting message is found in the order of posting.
    if (request->options.any_source && peer.wants_to_receive()) pull(to);
  }
  if (request->done || ended_) return request;
  wake_sleeper();
  if (!thread_.joinable()) thread_ = std::thread(&TcpMesh::work_in_background, this);
  if (!foreground_) has_work_.notify_one();
  return request;
}

void TcpMesh::poll() {
  Lock lock = lock_ahead_of_progress();
  progress();
  if (ended_) throw *ended_;
}

void TcpMesh::finish(Request& request) {
  --pending_;
  request.done = true;
}

// Gives each connection one turn in each direction, and returns whether anything moved.
bool TcpMesh::progress() {
  bool moved = false;
  for (int r : connected_) {
    pending_ -= peers_[r].receives.drop_superseded();
    if (peers_[r].wants_to_send()) moved |= push(peers_[r]);
    if (peers_[r].wants_to_receive()) moved |= pull(r);
  }
  if (moved) wake_sleeper();  // what it waits for may now be done
  return moved;
}

// Sends more of the peer's oldest send, and returns whether anything changed.
bool TcpMesh::push(Peer& peer) {
  Request& send = *peer.sends.front();
  const Envelope& envelope = send.envelope;
  TcpHeader header{kMagic, static_cast<uint32_t>(envelope.type), envelope.tag, envelope.count};
  const size_t of_header = std::min(send.moved, sizeof header), of_data = send.moved - of_header;
  iovec parts[] = {{reinterpret_cast<char*>(&header) + of_header, sizeof header - of_header},
                   {send.data + of_data, std::min(envelope.bytes() - of_data, kTurnBytes)}};
  msghdr message{};
  message.msg_iov = parts;
  message.msg_iovlen = std::size(parts);
  const ssize_t sent = sendmsg(peer.socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0) {
    peer.can_send = would_block();
    return !peer.can_send;
  }
  peer.traffic += sent;
  if ((send.moved += sent) == sizeof header + envelope.bytes()) {
    finish(send);
    peer.sends.pop_front();
  }
  return true;
}

// Returns how many bytes it could read, and notes if the connection has ended.
size_t TcpMesh::read(Peer& peer, void* to, size_t bytes) {
  const ssize_t got = recv(peer.socket, to, bytes, MSG_DONTWAIT);
  if (got <= 0) peer.can_receive = got < 0 && would_block();
  peer.traffic += std::max<ssize_t>(got, 0);
  return std::max<ssize_t>(got, 0);
}

// Receives more of the peer's current message, and returns whether anything changed.
bool TcpMesh::pull(int from) {
  Peer& peer = peers_[from];
  const uint64_t before = peer.traffic;
  if (!peer.arriving && !begin_message(from)) return peer.traffic != before || !peer.can_receive;
  Request& receive = *peer.arriving;
  if (const size_t bytes = std::min(receive.envelope.bytes() - receive.moved, kTurnBytes))
    receive.moved += receive.kind == RequestKind::add
                         ? read_and_add(peer, receive, std::min(bytes, kAddBytes))
                         : read(peer, receive.data + receive.moved, bytes);
  if (receive.moved < receive.envelope.bytes()) return peer.traffic != before || !peer.can_receive;
  const std::shared_ptr<Request> whole = std::move(peer.arriving);
  if (!peer.held) {
    finish(*whole);
    return true;
  }
  // Its receive may have been posted while it arrived.
  peer.unexpected.push_back({whole->envelope, std::move(peer.held)});
  if (const auto late = peer.receives.take(whole->envelope.tag)) deliver_unexpected(*late);
  return true;
}

// Reads the next header and chooses where its data goes. Returns false if it cannot do so yet.
bool TcpMesh::begin_message(int from) {
  Peer& peer = peers_[from];
  char* rest = reinterpret_cast<char*>(&peer.header) + peer.header_bytes;
  peer.header_bytes += read(peer, rest, sizeof peer.header - peer.header_bytes);
  if (peer.header_bytes < sizeof peer.header) return false;
  peer.header_bytes = 0;
  const std::optional<Envelope> sent = parse_header(peer.header);
  if (!sent) {
    end({ErrorKind::rank, names_[from] + " on " + hosts_[from] + " sent something that is no message"});
    return false;
  }
  if (const auto receive = peer.receives.take(sent->tag)) {
    if (accepts(*receive, *sent)) peer.arriving = receive;
    return !ended_;
  }
  peer.held.reset(new (std::nothrow) char[sent->bytes()]);
  if (!peer.held) {
    end({ErrorKind::rank, "there is no memory for an early message of " + sent->describe() +
                              " from " + names_[from] + "; post its receive sooner"});
    return false;
  }
  peer.arriving = std::make_shared<Request>(RequestKind::receive, from, *sent, peer.held.get());
  return true;
}

// Reads up to `bytes`, adds the elements that are whole, and returns how many bytes those have.
size_t TcpMesh::read_and_add(Peer& peer, Request& receive, size_t bytes) {
  char* const from = addend_.get();
  char* const to = receive.data + receive.moved;
  const size_t width = width_of(receive.envelope.type), held = peer.partial_bytes;
  std::memcpy(from, peer.partial, held);
  const size_t have = held + read(peer, from + held, bytes - held), whole = have / width * width;
  char* const parts[] = {to, from};
  if (whole)
    kernels.reduce(receive.envelope.type, receive.options.op, {parts, 2, whole / width, to, 0});
  std::memcpy(peer.partial, from + whole, peer.partial_bytes = have - whole);
  return whole;
}

// Returns whether a message fits its receive, and fails the mesh if it does not.
bool TcpMesh::accepts(Request& receive, const Envelope& sent) {
  if (receive.accept(sent)) return true;
  end({ErrorKind::mismatch, "the ranks disagree: " + names_[receive.peer] + " sent " +
                                sent.describe() + " but " + names_[rank] + " expected " +
                                receive.envelope.describe()});
  return false;
}

// Gives a receive the oldest unexpected message with its tag, and returns whether there was one.
bool TcpMesh::deliver_unexpected(Request& receive) {
  auto& messages = peers_[receive.peer].unexpected;
  auto found = std::find_if(messages.begin(), messages.end(),
                            [&](auto& each) { return each.envelope.tag == receive.envelope.tag; });
  if (found == messages.end() || !receive.claim()) return false;
  const Unexpected message = std::move(*found);
  messages.erase(found);
  if (!accepts(receive, message.envelope)) return true;
  char* const parts[] = {receive.data, message.data.get()};
  const auto [tag, count, type] = message.envelope;
  if (count && receive.kind == RequestKind::add)
    kernels.reduce(type, receive.options.op, {parts, 2, count, receive.data, 0});
  else if (count) std::memcpy(receive.data, parts[1], message.envelope.bytes());
  finish(receive);
  return true;
}

// Sleeps until a connection can move, another thread changes something, or `kMaxSleep` has passed.
void TcpMesh::sleep(Lock& lock) {
  if (polling_) return void(poll_ended_.wait_for(lock, kMaxSleep));
  polled_.assign(1, {wakeup_, POLLIN, 0});
  for (int r : connected_) {
    const Peer& peer = peers_[r];
    if (const short events = POLLOUT * peer.wants_to_send() | POLLIN * peer.wants_to_receive())
      polled_.push_back({peer.socket, events, 0});
  }
  polling_ = true;
  lock.unlock();
  eventfd_t ignored;
  ::poll(polled_.data(), polled_.size(), kMaxSleep.count());
  if (polled_[0].revents) eventfd_read(wakeup_, &ignored);
  lock.lock();
  polling_ = false;
  poll_ended_.notify_all();
}

void TcpMesh::wake_sleeper() {
  if (polling_) eventfd_write(wakeup_, 1);
}

void TcpMesh::work_in_background() {
  // Signals belong to the job's own threads.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (Lock lock(mutex_); !ended_; let_others_lock(lock)) {
    if (!pending_ || foreground_) has_work_.wait(lock);
    else if (!progress()) sleep(lock);
  }
}

void TcpMesh::wait(const Requests& requests, double timeout, const char* what) {
  auto is_over = [&] {
    return std::all_of(requests.begin(), requests.end(), [](auto& t) { return t->done.load(); });
  };
  if (is_over()) return;
  Foreground foreground(*this);
  Lock lock = lock_ahead_of_progress();
  // A background thread must leave the core to the thread that computes.
  const auto try_for = in_background ? std::chrono::microseconds(0) : kTryFor;
  auto moved_at = Clock::now(), checked_at = moved_at;
  uint64_t traffic = 0;
  for (Seconds waited{0};; let_others_lock(lock)) {
    const bool moved = progress();
    if (is_over()) return;
    if (ended_) throw *ended_;
    check_peers(requests, what);
    const auto now = Clock::now();
    if (moved) moved_at = now;
    else if (now - moved_at >= try_for) sleep(lock);
    else sched_yield();
    if (now - checked_at < kMaxSleep / 2) continue;

    uint64_t total = 0;
    for (auto& request : requests) total += request->done ? 0 : peers_[request->peer].traffic;
    // The cap keeps time in which this process was itself stopped from counting against a peer.
    waited += std::min<Seconds>(now - checked_at, 4 * kMaxSleep);
    if (std::exchange(traffic, total) != total) waited = Seconds(0);
    checked_at = now;
    lock.unlock();  // a signal's handler may call the mesh
    try {
      interrupt_();
    } catch (...) {
      lock.lock();
      end({ErrorKind::rank, std::string(what) + " was interrupted"});
      throw;
    }
    lock.lock();
    if (waited.count() >= timeout && !is_over())
      fail({ErrorKind::timeout, timeout_text(requests, timeout, what)});
  }
}

// Fails the mesh if a request needs a connection that has ended.
void TcpMesh::check_peers(const Requests& requests, const char* what) {
  for (auto& request : requests) {
    const int r = request->peer;
    const bool is_send = request->kind == RequestKind::send;
    if (!request->done && !(is_send ? peers_[r].can_send : peers_[r].can_receive))
      fail({ErrorKind::rank, std::string(what) + ": " + names_[r] + " on " + hosts_[r] +
                                 " died or left the group, or its link to " + hosts_[rank] +
                                 " broke"});
  }
}

std::string TcpMesh::timeout_text(const Requests& requests, double timeout,
                                  const char* what) const {
  std::vector<int> late;
  for (auto& request : requests)
    if (!request->done && !std::count(late.begin(), late.end(), request->peer))
      late.push_back(request->peer);
  std::string names = names_[late[0]];
  for (size_t i = 1; i < std::min<size_t>(late.size(), 8); ++i) names += ", " + names_[late[i]];
  if (late.size() > 8) names += " and " + std::to_string(late.size() - 8) + " more";
  char seconds[32];
  std::snprintf(seconds, sizeof seconds, "%g", timeout);
  return std::string(what) + " waited " + seconds + " s for " + names +
         "; after this timeout, check where that rank is, that the link between " + hosts_[rank] +
         " and " + hosts_[late[0]] +
         " works, and that all ranks make the same calls on the same groups in the same order";
}

// Records why the mesh has ended, and forgets all requests, whose memory it never touches again.
// Only the first call has an effect. The connections stay open, or a peer would blame this rank
// before it has been told the cause.
void TcpMesh::end(const Error& error) {
  if (ended_) return;
  ended_ = error;
  for (Peer& peer : peers_) {
    peer.sends.clear(), peer.receives.clear(), peer.unexpected.clear();
    peer.arriving.reset(), peer.held.reset();
  }
  wake_sleeper();
  has_work_.notify_one();
}

void TcpMesh::fail(const Error& error) {
  end(error);
  throw *ended_;
}

void TcpMesh::abort(const Error& error) {
  Lock lock = lock_ahead_of_progress();
  end(error);
  // A peer that is only sending would not notice a shutdown, but closing resets its connection.
  while (polling_) poll_ended_.wait(lock);
  for (int r : connected_) ::close(std::exchange(peers_[r].socket, -1));
  connected_.clear();
}

// Gives what has been sent a few seconds to reach the peers. Closing a socket that has unread input
// resets the connection, which would lose that.
void TcpMesh::linger() {
  const auto deadline = Clock::now() + kLingerFor;
  for (int r : connected_) shutdown(peers_[r].socket, SHUT_WR);
  for (int r : connected_) {
    Peer& peer = peers_[r];
    for (int unsent; peer.can_receive && Clock::now() < deadline;) {
      if (read(peer, addend_.get(), kAddBytes)) continue;
      // The count includes the one that stands for the shutdown.
      if (ioctl(peer.socket, SIOCOUTQ, &unsent) || unsent <= 1) break;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

void TcpMesh::close() {
  const Error closed{ErrorKind::usage, "the group is closed"};
  Lock lock = lock_ahead_of_progress();
  const bool is_orderly = !ended_;
  end(closed);
  if (is_orderly) linger();
  lock.unlock();
  abort(closed);
  lock.lock();
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

}  // namespace gradwire
