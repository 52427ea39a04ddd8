// Sends tagged messages between two ranks, through one ring buffer for each direction.
//
// Terms: in a ring, a message is an envelope followed by its data. As in MPI, a message is
// unexpected if no receive has been posted for its tag.
//
// Invariant: messages from one peer with one tag are received in the order in which they were sent.
// An unexpected message stays in the ring, where it can hold up its sender. It is moved to the heap
// only when a posted receive needs a message that is behind it.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "outgoing_copy.hpp"
#include "request.hpp"
#include "waiter.hpp"

namespace gradwire {

// Runs one rank's sends and receives. Any thread may call it. Data is moved by the threads that
// post or wait, and by a background thread while none is waiting.
class PointToPoint {
 public:
  PointToPoint(const Segment& segment, Waiter& waiter, const Kernels& kernels)
      : segment_(segment), waiter_(waiter), kernels_(kernels) {
    for (int r = 0; r < segment.size; ++r) peers_.emplace_back(kernels);
  }
  ~PointToPoint() { stop(); }

  // Starts a send or receive, and moves as much as it can without blocking. The caller keeps `data`
  // alive until the request is done or `stop` has returned.
  std::shared_ptr<Request> post(RequestKind kind, int peer, Envelope envelope, char* data,
                                ReceiveOptions options = {});
  // Moves as much as it can without blocking.
  void poll();
  // Blocks until `request` is done. It fails the group if the message does not fit, if the peer is
  // lost, or if nothing moves for `timeout` seconds.
  void wait(Request& request, double timeout);
  // Stops moving data, and joins the background thread.
  void stop();

 private:
  // Holds an unexpected message that had to leave the ring.
  struct Unexpected {
    Envelope envelope;
    std::unique_ptr<char[]> data;
    bool complete = false;
  };
  // Holds the unfinished requests and the unexpected messages of one peer, oldest first.
  struct Peer {
    explicit Peer(const Kernels& kernels) : copy_out(kernels) {}
    OutgoingCopy copy_out;
    std::deque<std::shared_ptr<Request>> sends;
    PostedReceives receives;
    std::list<Unexpected> unexpected;
    std::shared_ptr<Request> arriving;  // where the ring's current message goes
    bool arriving_unexpected = false;
  };

  // The caller of these must hold the mutex. Each is described above its definition.
  bool progress();
  bool push(int to);
  bool pull(int from);
  bool match_message(int from);
  void deliver_unexpected(Peer& peer);
  bool check_envelope(Request& receive, const Envelope& sent);
  void receive_bytes(Request& receive, char* from, size_t bytes) const;
  void finish(Request& request);

  // Returns the futex on which rank `r` sleeps until one of its rings changes.
  Futex doorbell(int r) const {
    return {segment_.header(r).doorbell, segment_.header(r).doorbell_sleepers};
  }
  void notify(int r) const;
  void work_in_background();

  const Segment& segment_;
  Waiter& waiter_;
  const Kernels& kernels_;
  std::mutex mutex_;
  std::deque<Peer> peers_;
  int pending_ = 0;  // requests that are not done
  bool stopped_ = false, parked_ = false;
  std::atomic<int> waiters_{0};  // threads inside `wait`
  std::condition_variable unpark_;
  std::thread thread_;
};

}  // namespace gradwire
