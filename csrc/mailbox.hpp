// Tagged messages between two ranks, through one ring per direction.
//
// Messages from one peer with one tag arrive in order. A message stays in the ring, holding up
// its sender, until a receive for it is posted. Only when a receive waits for something behind
// it is it moved to the heap.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <thread>

#include "watch.hpp"

namespace gradwire {

struct Envelope {
  int64_t tag;
  uint64_t count;
  Type type;
  size_t bytes() const { return count * kTypeBytes[static_cast<int>(type)]; }
};

// Python reads the names, so a name's position is its code. `add` receives onto what is there.
enum class Motion : uint8_t { send, receive, add };
inline constexpr const char* kMotionNames[] = {"send", "receive", "add"};

struct Request {
  Request(Motion motion, int peer, Envelope envelope, char* data)
      : motion(motion), peer(peer), envelope(envelope), data(data) {}
  const Motion motion;
  const int peer;
  const Envelope envelope;
  char* const data;
  size_t moved = 0;
  bool announced = false;
  std::string mismatch;
  std::atomic<bool> done{false};
};

class Mailbox {
 public:
  Mailbox(const Segment& segment, Watch& watch, const Kernels& kernels)
      : segment_(segment), watch_(watch), kernels_(kernels), peers_(segment.size) {}
  ~Mailbox() { stop(); }

  // The caller keeps `data` alive until the request is done or stop() has returned.
  std::shared_ptr<Request> post(Motion motion, int peer, Envelope envelope, char* data);
  void wait(Request& request, double timeout);
  void stop();

 private:
  // A message whose receive had not been posted when it had to leave the ring.
  struct Early {
    Envelope envelope;
    std::unique_ptr<char[]> data;
    bool whole = false;
  };
  struct Peer {
    std::deque<std::shared_ptr<Request>> sends;
    std::list<std::shared_ptr<Request>> receives;
    std::list<Early> early;
    std::shared_ptr<Request> arriving;  // where the ring's current message goes
    bool arriving_early = false;
  };

  // These need the mutex, and return whether anything moved.
  bool progress();
  bool push(int to);
  bool pull(int from);
  bool open_message(int from);
  void deliver_early(Peer& peer);
  bool accepts(Request& receive, const Envelope& sent);
  void absorb(Request& receive, char* from, size_t bytes) const;
  void finish(Request& request);

  Signal bell(int r) const { return {segment_.header(r).bell, segment_.header(r).bell_sleepers}; }
  void ring_bell(int r) const;
  void work_in_background();

  const Segment& segment_;
  Watch& watch_;
  const Kernels& kernels_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  int pending_ = 0;
  bool stopped_ = false, parked_ = false;
  std::atomic<int> waiters_{0};
  std::condition_variable unpark_;
  std::thread helper_;
};

}  // namespace gradwire
