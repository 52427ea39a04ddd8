// Implements tcp_collectives.hpp with the sends and receives of the mesh.
#include "tcp_collectives.hpp"

#include <algorithm>
#include <cstring>

namespace gradwire {
namespace {

// Python's tags are not negative.
constexpr int64_t kCallTag = -1, kFirstSegmentTag = -2;
// With this many segments under way, one's messages travel while the other's turn round.
constexpr size_t kSegmentsAtOnce = 2;

}  // namespace

// Sends every peer the description of this rank's call, followed by `bytes` of `data`. Returns
// whether all of their messages begin with the same description, and are as long.
bool TcpCollectives::exchange(const std::string& call, const char* data, size_t bytes,
                              double timeout) {
  const size_t longest = kCallBytes + small_bytes_;
  messages_.resize(mesh_.size * longest);
  char* const own = message_of(mesh_.rank);
  std::memset(own, 0, kCallBytes);
  call.copy(own, kCallBytes);
  if (bytes) std::memcpy(own + kCallBytes, data, bytes);
  Transfers transfers;
  // Each rank begins with its own neighbour, so that no rank is everyone's first.
  for (int distance = 1; distance < mesh_.size; ++distance) {
    const int peer = (mesh_.rank + distance) % mesh_.size;
    const Envelope sent{kCallTag, kCallBytes + bytes, Type::u8}, most{kCallTag, longest, Type::u8};
    transfers.push_back(mesh_.post(RequestKind::send, peer, sent, own));
    transfers.push_back(mesh_.post(RequestKind::receive, peer, most, message_of(peer), Op::sum, true));
  }
  mesh_.wait(transfers, timeout, call.substr(0, call.find('(')).c_str());
  return std::all_of(transfers.begin(), transfers.end(), [&](auto& each) {
    return each->envelope.count == kCallBytes + bytes && !std::memcmp(each->data, own, kCallBytes);
  });
}

bool TcpCollectives::agree(const std::string& call, double timeout) {
  TcpMesh::Foreground foreground(mesh_);
  return exchange(call, nullptr, 0, timeout);
}

// A small tensor takes one step: every rank gets all of them, and reduces them in rank order.
bool TcpCollectives::all_reduce(const std::string& call, const Schedule& schedule, char* data,
                                Type type, Op op, double timeout) {
  TcpMesh::Foreground foreground(mesh_);
  const size_t bytes = schedule.count * kTypeBytes[static_cast<int>(type)];
  if (!exchange(call, data, bytes <= small_bytes_ ? bytes : 0, timeout)) return false;
  if (bytes > small_bytes_) {
    run(schedule, data, type, op, timeout);
  } else if (bytes) {
    std::vector<char*> parts;
    for (int r = 0; r < mesh_.size; ++r) parts.push_back(message_of(r) + kCallBytes);
    mesh_.kernels.reduce(type, op, {parts.data(), mesh_.size, schedule.count, data, 0});
  }
  return true;
}

// Takes the segments through their steps. Each lane holds one segment at a time, and the lanes take
// turns. All ranks thus post their messages in the same order, and none arrives unexpected.
void TcpCollectives::run(const Schedule& schedule, char* data, Type type, Op op, double timeout) {
  const size_t width = kTypeBytes[static_cast<int>(type)], steps = schedule.steps.size();
  const size_t segments = (schedule.count + schedule.segment - 1) / schedule.segment;
  Transfers lanes[kSegmentsAtOnce];
  for (size_t first = 0; first < segments; first += kSegmentsAtOnce) {
    for (size_t number = 0; number < steps; ++number) {
      for (size_t lane = 0; lane < std::min(kSegmentsAtOnce, segments - first); ++lane) {
        mesh_.wait(lanes[lane], timeout, "all_reduce");
        lanes[lane].clear();
        const size_t segment = first + lane;
        const Step& step = (segment + 1 < segments ? schedule.steps : schedule.last_steps)[number];
        auto post = [&](RequestKind kind, const Step::Message& message) {
          if (message.stop == message.start) return;
          const int64_t tag = kFirstSegmentTag - static_cast<int64_t>(lane);
          char* const start = data + (segment * schedule.segment + message.start) * width;
          const Envelope envelope{tag, message.stop - message.start, type};
          lanes[lane].push_back(mesh_.post(kind, message.peer, envelope, start, op));
        };
        post(RequestKind::send, step.send);
        post(step.adds ? RequestKind::add : RequestKind::receive, step.receive);
      }
    }
  }
  for (const Transfers& lane : lanes) mesh_.wait(lane, timeout, "all_reduce");
}

}  // namespace gradwire
