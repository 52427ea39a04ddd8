// Implements tcp_collectives.hpp with the sends and receives of the mesh.
#include "tcp_collectives.hpp"

#include <algorithm>
#include <cstring>

namespace gradwire {
namespace {

// Python's tags are not negative.
constexpr int64_t kCallTag = -1, kSegmentTag = -2;

}  // namespace

TcpCollectives::TcpCollectives(TcpMesh& mesh, Hosts hosts, size_t small_bytes)
    : mesh_(mesh), hosts_(std::move(hosts)),
      small_bytes_(static_cast<int>(hosts_.size()) == mesh.size ? small_bytes : 0),
      messages_(mesh.size * (kCallBytes + small_bytes_)) {
  while (!std::count(hosts_[host_].begin(), hosts_[host_].end(), mesh.rank)) ++host_;
}

// Sends this rank's message, which has `bytes` of data, to one rank of every other host. Returns
// whether all the messages that this rank gets in turn describe the same call, and are as long.
//
// Every rank speaks for itself, so that a timeout names the one that is late and not its host.
bool TcpCollectives::agrees_with_other_hosts(size_t bytes, const char* what, double timeout) {
  TcpMesh::Foreground foreground(mesh_);
  char* const own = message_of(mesh_.rank);
  const Envelope sent{kCallTag, kCallBytes + bytes, Type::u8};
  const Envelope longest{kCallTag, kCallBytes + small_bytes_, Type::u8};
  Requests requests;
  // Each host begins with its own neighbour, so that no host is everyone's first.
  for (size_t distance = 1; distance < hosts_.size(); ++distance) {
    const size_t other = (host_ + distance) % hosts_.size();
    requests.push_back(mesh_.post(RequestKind::send, member(other, mesh_.rank), sent, own));
    for (int r : hosts_[other])
      if (member(host_, r) == mesh_.rank)
        requests.push_back(mesh_.post(RequestKind::receive, r, longest, message_of(r), {Op::sum, true}));
  }
  mesh_.wait(requests, timeout, what);
  return std::all_of(requests.begin(), requests.end(), [&](auto& each) {
    return each->envelope.count == sent.count && !std::memcmp(each->data, own, kCallBytes);
  });
}

// Sends the description of this rank's call, followed by `bytes` of `data`, and returns whether all
// ranks have sent the same description.
bool TcpCollectives::exchange(Collectives* local, const std::string& call, const char* data,
                              size_t bytes, double timeout) {
  char* const own = message_of(mesh_.rank);
  std::memset(own, 0, kCallBytes);
  call.copy(own, kCallBytes);
  if (bytes) std::memcpy(own + kCallBytes, data, bytes);
  const bool agrees = agrees_with_other_hosts(bytes, call.substr(0, call.find('(')).c_str(), timeout);
  if (is_alone()) return agrees;
  // A rank that has seen a different call tells its host so, by an empty description.
  if (!agrees) std::memset(own, 0, kCallBytes);
  std::vector<char*> calls;
  for (int r : hosts_[host_]) calls.push_back(message_of(r));
  local->all_gather(calls.data(), own, kCallBytes, Type::u8);
  return agrees && std::all_of(calls.begin(), calls.end(),
                               [&](char* each) { return !std::memcmp(each, own, kCallBytes); });
}

// A small tensor takes one step: every rank gets all of them, and reduces them in rank order.
bool TcpCollectives::all_reduce(Collectives* local, const std::string& call,
                                const Schedule& schedule, char* data, Type type, Op op,
                                double timeout) {
  const size_t bytes = schedule.count * kTypeBytes[static_cast<int>(type)];
  if (!exchange(local, call, data, bytes <= small_bytes_ ? bytes : 0, timeout)) return false;
  if (bytes > small_bytes_) {
    run(local, schedule, data, type, op, timeout);
  } else if (bytes) {
    std::vector<char*> parts;
    for (int r = 0; r < mesh_.size; ++r) parts.push_back(message_of(r) + kCallBytes);
    mesh_.kernels.reduce(type, op, {parts.data(), mesh_.size, schedule.count, data, 0});
  }
  return true;
}

// Takes the segments through a pipeline. A host reduces a segment onto one of its ranks, the leader.
// The leaders take the steps, and each then broadcasts the result on its host. Ranks lead in turn.
//
// Invariant: all ranks post their messages in the same order, and wait only for what was posted
// earlier in that order. So one tag serves all of them, and there is no deadlock.
void TcpCollectives::run(Collectives* local, const Schedule& schedule, char* data, Type type, Op op,
                         double timeout) {
  // While a rank works inside its host, the background thread has to move its messages.
  std::optional<TcpMesh::Foreground> foreground;
  if (is_alone()) foreground.emplace(mesh_);
  const size_t width = kTypeBytes[static_cast<int>(type)], steps = schedule.steps.size();
  const size_t segments = (schedule.count + schedule.segment - 1) / schedule.segment;
  const size_t gap = std::min(schedule.segments_per_step, segments), depth = steps * gap;
  std::vector<Requests> in_flight(std::min(depth + 1, segments));

  // Takes segment `index` from the end of the step before `number` into that step.
  const auto advance = [&](size_t index, size_t number) {
    char* const start = data + index * schedule.segment * width;
    const size_t count = std::min(schedule.segment, schedule.count - index * schedule.segment);
    const int leader = static_cast<int>(index % hosts_[host_].size());
    Requests& requests = in_flight[index % in_flight.size()];
    mesh_.wait(requests, timeout, "all_reduce");
    requests.clear();
    if (number == 0 && !is_alone()) local->reduce(start, start, count, type, op, leader);
    if (number == steps && !is_alone()) local->broadcast(start, count, type, leader);
    if (number == steps || member(host_, index) != mesh_.rank) return;
    const Step& step = (index + 1 < segments ? schedule.steps : schedule.last_steps)[number];
    const auto post = [&](RequestKind kind, const Step::Message& message) {
      if (message.stop == message.start) return;
      const Envelope envelope{kSegmentTag, message.stop - message.start, type};
      requests.push_back(mesh_.post(kind, member(message.host, index), envelope,
                                    start + message.start * width, {op}));
    };
    post(RequestKind::send, step.send);
    post(step.adds ? RequestKind::add : RequestKind::receive, step.receive);
  };
  for (size_t tick = 0; tick < segments + depth; ++tick)
    for (size_t number = 0; number <= steps && number * gap <= tick; ++number)
      if (tick - number * gap < segments) advance(tick - number * gap, number);
}

}  // namespace gradwire
