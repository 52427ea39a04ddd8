// Runs collectives among hosts that have one rank each, with no Python between their messages.
//
// The algorithms are not here. comm/algorithms/steps.py lists their steps, and this carries them out.
#pragma once

#include "tcp_mesh.hpp"

namespace gradwire {

// Describes one step of an algorithm: at most one send and one receive, each of the elements
// `start` to `stop` of a segment. One of no elements is left out.
struct Step {
  struct Message {
    int peer;
    size_t start, stop;
  } send, receive;
  // Whether what arrives is combined with the segment's elements, or replaces them.
  bool adds;
};

// Describes an all-reduce of one length, which is cut into segments that each take all the steps.
struct Schedule {
  size_t count, segment;
  // The last segment may be shorter, so it has steps of its own. There are as many of them.
  std::vector<Step> steps, last_steps;
};

// Runs one rank's side of each collective. Only one thread may call it at a time.
class TcpCollectives {
 public:
  // The length at which the description of a call is cut off.
  static constexpr size_t kCallBytes = 128;

  // A tensor of up to `small_bytes` travels in the message that describes its call.
  TcpCollectives(TcpMesh& mesh, size_t small_bytes) : mesh_(mesh), small_bytes_(small_bytes) {}

  // Returns whether all ranks describe their call as `call`. They all get the same answer.
  bool agree(const std::string& call, double timeout);
  // Reduces `data` in place if all ranks agree on `call`, and returns whether they do.
  bool all_reduce(const std::string& call, const Schedule& schedule, char* data, Type type, Op op,
                  double timeout);

 private:
  bool exchange(const std::string& call, const char* data, size_t bytes, double timeout);
  void run(const Schedule& schedule, char* data, Type type, Op op, double timeout);
  // Returns where the message of rank `r` is kept.
  char* message_of(int r) { return messages_.data() + r * (kCallBytes + small_bytes_); }

  TcpMesh& mesh_;
  const size_t small_bytes_;
  std::vector<char> messages_;
};

}  // namespace gradwire
