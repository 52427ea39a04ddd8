// Runs an all-reduce among the ranks of several hosts, with no Python between its messages.
//
// The algorithms are not here. comm/algorithms/steps.py lists their steps, and this carries them out.
#pragma once

#include "collectives.hpp"
#include "tcp_mesh.hpp"

namespace gradwire {

// Describes one step of an algorithm among hosts: at most one send and one receive, each of the
// elements `start` to `stop` of a segment. One of no elements is left out.
struct Step {
  struct Message {
    int host;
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
  // How many new segments start while the messages of one step travel.
  size_t segments_per_step;
};

// Runs one rank's side of each collective. Only one thread may call it at a time.
//
// In each call, `local` runs the collectives inside this rank's host. It is unused, and may be null,
// if the rank is alone there.
class TcpCollectives {
 public:
  using Hosts = std::vector<std::vector<int>>;
  // The length at which the description of a call is cut off.
  static constexpr size_t kCallBytes = 128;

  // `hosts` lists the ranks of each host. If each has one, a tensor of up to `small_bytes` travels
  // in the message that describes its call.
  TcpCollectives(TcpMesh& mesh, Hosts hosts, size_t small_bytes);

  // Returns whether all ranks describe their call as `call`. They all get the same answer.
  bool agree(Collectives* local, const std::string& call, double timeout) {
    return exchange(local, call, nullptr, 0, timeout);
  }
  // Reduces `data` in place if all ranks agree on `call`, and returns whether they do.
  bool all_reduce(Collectives* local, const std::string& call, const Schedule& schedule, char* data,
                  Type type, Op op, double timeout);

 private:
  bool exchange(Collectives* local, const std::string& call, const char* data, size_t bytes,
                double timeout);
  bool agrees_with_other_hosts(size_t bytes, const char* what, double timeout);
  void run(Collectives* local, const Schedule& schedule, char* data, Type type, Op op,
           double timeout);
  // Returns where the message of rank `r` is kept.
  char* message_of(int r) { return messages_.data() + r * (kCallBytes + small_bytes_); }
  // Returns the rank of `host` whose turn `number` is.
  int member(size_t host, size_t number) const { return hosts_[host][number % hosts_[host].size()]; }
  bool is_alone() const { return hosts_[host_].size() == 1; }

  TcpMesh& mesh_;
  const Hosts hosts_;
  const size_t small_bytes_;
  // This rank's position in `hosts_`.
  size_t host_ = 0;
  std::vector<char> messages_;
};

}  // namespace gradwire
