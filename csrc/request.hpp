// Describes a send or a receive, whether it goes through shared memory or over TCP.
#pragma once

#include <algorithm>
#include <atomic>
#include <list>
#include <memory>
#include <string>

#include "kernels.hpp"

namespace gradwire {

// Describes a message. A receive is matched by the tag, and must agree on the count and the type.
struct Envelope {
  int64_t tag;
  uint64_t count;
  Type type;
  size_t bytes() const { return count * kTypeBytes[static_cast<int>(type)]; }
  std::string describe() const {
    return std::to_string(count) + " x " + kTypeNames[static_cast<int>(type)];
  }
};

// Says what a request does. `add` receives a message and adds it to the tensor. Python takes a
// name's position in the list as its code, so both must keep the same order.
enum class RequestKind : uint8_t { send, receive, add };
inline constexpr const char* kRequestKindNames[] = {"send", "receive", "add"};

// Links the receives that together make one receive from any rank. One is posted for each peer, and
// the first to meet a message takes it. The others then end with no effect.
struct AnySource {
  std::atomic<bool> taken{false};
};

// Says how a receive treats its message.
struct ReceiveOptions {
  // How an `add` combines what arrives with the tensor.
  Op op = Op::sum;
  // Whether it also takes a message of fewer elements. It then gets that one's count.
  bool may_be_shorter = false;
  std::shared_ptr<AnySource> any_source = nullptr;
};

// Tracks one send or receive, from when it is posted until it is done.
struct Request {
  Request(RequestKind kind, int peer, Envelope envelope, char* data, ReceiveOptions options = {})
      : kind(kind), peer(peer), envelope(envelope), data(data), options(std::move(options)) {}

  // Takes a message for this receive, unless another of its `AnySource` has taken one.
  bool claim() {
    if (!options.any_source || !options.any_source->taken.exchange(true)) matched = true;
    return matched;
  }
  bool is_superseded() const { return options.any_source && options.any_source->taken && !matched; }
  // Returns whether the message fits this receive, which then takes its envelope.
  bool accept(const Envelope& sent) {
    const bool is_shorter = options.may_be_shorter && sent.count < envelope.count;
    if (sent.type != envelope.type || (sent.count != envelope.count && !is_shorter)) return false;
    envelope = sent;
    return true;
  }

  const RequestKind kind;
  const int peer;
  Envelope envelope;
  char* const data;
  const ReceiveOptions options;
  // The bytes so far. Over TCP, those of a send include its header.
  size_t moved = 0;
  bool envelope_sent = false;
  // The error text, if the message did not fit this receive.
  std::string mismatch;
  std::atomic<bool> matched{false}, done{false};
};

// Holds the receives from one peer that have no message yet, oldest first.
struct PostedReceives : std::list<std::shared_ptr<Request>> {
  // Removes and returns the receive that takes a message with `tag`, or null if there is none.
  std::shared_ptr<Request> take(int64_t tag) {
    auto found = std::find_if(begin(), end(), [&](auto& receive) {
      return receive->envelope.tag == tag && receive->claim();
    });
    if (found == end()) return nullptr;
    auto receive = *found;
    erase(found);
    return receive;
  }
  // Removes the receives that are superseded, and returns how many there were.
  int drop_superseded() {
    const size_t before = size();
    remove_if([](auto& receive) { return receive->is_superseded() && (receive->done = true); });
    return static_cast<int>(before - size());
  }
};

}  // namespace gradwire
