// Sends tagged messages between ranks on different hosts, over one TCP connection for each pair.
//
// Terms: on a connection, a message is a header followed by its data. As in MPI, a message is
// unexpected if no receive has been posted for its tag.
//
// Invariant: messages from one peer with one tag are received in the order in which they were sent.
// A connection is read only while a receive waits on it, so an unexpected message goes to the heap
// only when a posted receive needs a message that is behind it.
#pragma once

#include <poll.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "request.hpp"
#include "waiter.hpp"

namespace gradwire {

// Precedes each message. Its fields are little-endian, as are the elements that follow.
struct TcpHeader {
  uint32_t magic, type;
  int64_t tag;
  uint64_t count;
};

// Returns what a header describes, or nothing if no rank could have sent it.
std::optional<Envelope> parse_header(const TcpHeader& header);

using Requests = std::vector<std::shared_ptr<Request>>;

// Runs one rank's sends and receives. Any thread may call it. Data is moved by the threads that
// post or wait, and by a background thread while none is waiting.
class TcpMesh {
 public:
  // Takes ownership of `sockets`, which has one for each rank, or -1 for a rank of this host.
  // `names` and `hosts` are for error messages. `interrupt` is called during long waits, and must
  // throw if the user has asked to stop.
  TcpMesh(int rank, const std::vector<int>& sockets, std::vector<std::string> names,
          std::vector<std::string> hosts, const Kernels& kernels, void (*interrupt)());
  ~TcpMesh();

  const int rank, size;
  const Kernels& kernels;
  // Whether the waiting thread works in the background of another thread that computes.
  std::atomic<bool> in_background{false};

  // Keeps the background thread asleep while it exists, for a caller that will wait very soon.
  class Foreground {
   public:
    explicit Foreground(TcpMesh& mesh) : mesh_(mesh) { ++mesh_.foreground_; }
    ~Foreground();

   private:
    TcpMesh& mesh_;
  };

  // Starts a send or receive. The caller keeps `data` alive until it is done, or the mesh has ended.
  std::shared_ptr<Request> post(RequestKind kind, int peer, Envelope envelope, char* data,
                                ReceiveOptions options = {});
  // Gives each connection one turn, without blocking.
  void poll();
  // Blocks until all are done. It fails the mesh if a message does not fit, if a peer is lost, or
  // if nothing moves for `timeout` seconds. `what` names the operation in errors.
  void wait(const Requests& requests, double timeout, const char* what);
  // Fails the mesh from any thread, and ends its connections, so that the peers stop waiting too.
  void abort(const Error& error);
  // Leaves in good order. What has been sent still arrives.
  void close();

 private:
  // Holds an unexpected message that had to leave the connection.
  struct Unexpected {
    Envelope envelope;
    std::unique_ptr<char[]> data;
  };
  // Holds one connection, and its unfinished requests and unexpected messages, oldest first.
  struct Peer {
    int socket = -1;
    bool can_send = true, can_receive = true;
    // It counts all bytes in both directions, so that a wait can tell a slow link from a dead one.
    uint64_t traffic = 0;
    std::deque<std::shared_ptr<Request>> sends;
    PostedReceives receives;
    std::list<Unexpected> unexpected;
    TcpHeader header{};
    size_t header_bytes = 0;
    // Where the current message goes. For an unexpected one, `held` owns that memory.
    std::shared_ptr<Request> arriving;
    std::unique_ptr<char[]> held;
    // The first bytes of an element to add, whose others have yet to arrive.
    char partial[8];
    size_t partial_bytes = 0;

    bool wants_to_send() const { return can_send && !sends.empty(); }
    bool wants_to_receive() const { return can_receive && (arriving || !receives.empty()); }
  };
  using Lock = std::unique_lock<std::mutex>;

  // The caller of these must hold the mutex. Each is described above its definition.
  bool progress();
  bool push(Peer& peer);
  bool pull(int from);
  size_t read(Peer& peer, void* to, size_t bytes);
  bool begin_message(int from);
  size_t read_and_add(Peer& peer, Request& receive, size_t bytes);
  bool accepts(Request& receive, const Envelope& sent);
  bool deliver_unexpected(Request& receive);
  void finish(Request& request);
  void sleep(Lock& lock);
  void wake_sleeper();
  void linger();
  void end(const Error& error);
  [[noreturn]] void fail(const Error& error);
  void check_peers(const Requests& requests, const char* what);
  std::string timeout_text(const Requests& requests, double timeout, const char* what) const;

  Lock lock_ahead_of_progress();
  void let_others_lock(Lock& lock);
  void work_in_background();

  const std::vector<std::string> names_, hosts_;
  void (*interrupt_)();
  std::mutex mutex_;
  std::vector<Peer> peers_;
  // The ranks that have a connection.
  std::vector<int> connected_;
  // What arrives to be added passes through here, which stays in the cache.
  std::unique_ptr<char[]> addend_;
  // Why the mesh has failed or closed.
  std::optional<Error> ended_;
  // One thread at a time sleeps in `poll`, and `wakeup_` wakes it. Others wait for `poll_ended_`.
  bool polling_ = false;
  int wakeup_;
  std::vector<pollfd> polled_;
  std::condition_variable poll_ended_, has_work_;
  // The requests that are not done, the `Foreground`s, and the threads that wait for the mutex.
  std::atomic<int> pending_{0}, foreground_{0}, locking_{0};
  std::thread thread_;
};

}  // namespace gradwire
