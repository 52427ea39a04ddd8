// Implements the collectives of collectives.hpp. Below, n is the number of ranks.
#include "collectives.hpp"

#include <algorithm>
#include <cstdio>

namespace gradwire {
namespace {

// An all-reduce is small if each rank would read at most this many bytes from its peers. Up to
// there, reducing the whole tensor on every rank costs less than a second step.
constexpr size_t kSmallBytes = 8192;

// A chunk is made this much shorter than a power of two. AMD's Zen confuses cache lines that are
// exactly 2 MiB and 64 KiB apart, which makes an all-reduce of 4 MiB three times as slow.
constexpr size_t kSkew = 4096;

size_t item_size(Type type) { return kTypeBytes[static_cast<int>(type)]; }
size_t bytes_of(const Call& call) { return call.count * item_size(call.type); }

// Cuts `bytes` into one slice per rank, at cache lines. The last slices may be short or empty.
struct Slices {
  Slices(size_t bytes, int size) : bytes(bytes), span(round_up((bytes + size - 1) / size, kLine)) {}
  // Returns the offset in the tensor of byte `at` of slice `r`, clamped to the end of the slice.
  size_t start(int r, size_t at = 0) const { return std::min(r * span + std::min(at, span), bytes); }
  // Returns how many bytes slice `r` has from `at` on, up to `most`.
  size_t length(int r, size_t at, size_t most) const { return start(r, at + most) - start(r, at); }
  size_t bytes, span;
};

}  // namespace

void Collectives::barrier() { steps_.begin({Collective::barrier, {}, {}, 0, 0, 0}); }

// Moves a tensor through the slots, with one step for each chunk.
//
// `write(at, bytes)` fills this rank's slot before the step, and `read(at, bytes)` uses the peers'
// slots after it. An empty tensor takes one step too, so that the calls are still compared.
// Invariant: that of step_barrier.hpp, since each slot is read only until the next step.
template <class Write, class Read>
void Collectives::stream_slots(const Call& call, size_t chunk, Write write, Read read) {
  size_t total = bytes_of(call), at = 0;
  do {
    size_t bytes = std::min(chunk, total - at);
    write(at, bytes);
    at == 0 ? steps_.begin(call) : steps_.step();
    read(at, bytes);
    at += bytes;
  } while (at < total);
}

void Collectives::all_reduce(char* data, size_t count, Type type, Op op) {
  if (size_ == 1) return;
  Call call{Collective::all_reduce, type, op, 0, count, 0};
  size_t bytes = bytes_of(call);
  if (bytes * (size_ - 1) <= kSmallBytes) return reduce_small(data, call);
  auto buffer = buffer_holding(data, bytes);
  if (!buffer || !reduce_in_place(*buffer, data, call)) reduce_through_channels(data, call);
}

// All-reduces a small tensor: every rank copies it to its slot, and after one step reduces all n
// copies itself.
void Collectives::reduce_small(char* data, const Call& call) {
  stream_slots(
      call, segment_.slot_bytes,
      [&](size_t at, size_t bytes) { kernels_.copy(steps_.outgoing(), data + at, bytes); },
      [&](size_t at, size_t bytes) {
        for (int r = 0; r < size_; ++r) parts_[r] = r == rank_ ? data + at : steps_.incoming(r);
        kernels_.reduce(call.type, call.op,
                        {parts_.data(), size_, bytes / item_size(call.type), data + at, 0});
      });
}

// All-reduces a large tensor, as a reduce-scatter and an all-gather in one pipeline.
//
// Terms: the tensor is cut into n slices, and rank r reduces slice r. A slice is cut into pieces
// that fit half a channel. Turn t reduces piece t of every slice, and takes one step.
//
// Channel (p, r) carries p's piece of slice r to rank r, which writes the result over it. In the
// next turn p copies the result out, and puts a later piece in. Each cache line thus changes cores
// twice, where a separate slot for the result would move it four times.
//
// Invariant: in turn t, only r touches half t % 2 of channel (p, r), and only p touches the other
// half. Between calls, both halves are p's.
void Collectives::reduce_through_channels(char* data, const Call& call) {
  const Slices slices(bytes_of(call), size_);
  const size_t half = segment_.channel_bytes / 2, chunk = half > 2 * kSkew ? half - kSkew : half;
  const size_t turns = (slices.span + chunk - 1) / chunk;
  const auto piece = [&](int r, size_t turn) { return data + slices.start(r, turn * chunk); };
  const auto length = [&](int r, size_t turn) { return slices.length(r, turn * chunk, chunk); };
  for (int r = 0; r < size_; ++r)
    if (r != rank_) kernels_.copy(segment_.channel_half(rank_, r, 0), piece(r, 0), length(r, 0));
  steps_.begin(call);
  // A rank that passed a shared buffer spent that step in `reduce_in_place`, and has not filled
  // its channels yet. It begins the call again, so this rank must too.
  for (int r = 0; r < size_; ++r) {
    if (steps_.call_of(r).buffer_offset == 0) continue;
    steps_.begin(call);
    break;
  }
  for (size_t turn = 0; turn <= turns; ++turn) {
    if (turn) steps_.step();
    // The last peer's channel is refilled in the same pass as the reduction, and the others before
    // it.
    Refill last{};
    for (int r = 0; r < size_; ++r) {
      parts_[r] = r == rank_ ? piece(r, turn) : segment_.channel_half(r, rank_, turn);
      if (r == rank_) continue;
      kernels_.refill(last);
      last = {segment_.channel_half(rank_, r, turn + 1), turn ? piece(r, turn - 1) : nullptr,
              piece(r, turn + 1), length(r, turn + 1)};
      if (turn) drain(last, length(r, turn - 1));
    }
    const size_t count = length(rank_, turn) / item_size(call.type);
    kernels_.reduce(call.type, call.op, {parts_.data(), size_, count, nullptr, peer_mask(), last});
  }
}

// Copies out the part of a channel's `held` bytes that `refill` does not cover. Near the end of a
// tensor, a channel holds more than there is to put in its place.
void Collectives::drain(const Refill& refill, size_t held) const {
  kernels_.copy(refill.result + refill.bytes, refill.channel + refill.bytes, held - refill.bytes);
}

// All-reduces a tensor in a shared buffer, with no copy and in two steps. Returns false, with
// nothing changed, unless every rank passed the same offset in the same buffer.
//
// Rank r reduces slice r of every rank's tensor, and writes the result to all of them.
// Invariant: between the two steps, only rank r touches slice r of any rank's tensor.
bool Collectives::reduce_in_place(const Buffer& buffer, char* data, Call call) {
  size_t offset = data - buffer.part(rank_);
  call.buffer_offset = buffer.offset + offset;
  steps_.begin(call);
  for (int r = 0; r < size_; ++r)
    if (steps_.call_of(r).buffer_offset != call.buffer_offset) return false;
  const Slices slices(bytes_of(call), size_);
  for (int r = 0; r < size_; ++r) parts_[r] = buffer.part(r) + offset + slices.start(rank_);
  size_t count = slices.length(rank_, 0, slices.span) / item_size(call.type);
  kernels_.reduce(call.type, call.op, {parts_.data(), size_, count, nullptr, 0});
  steps_.step();
  steps_.throw_if_peer_failed();
  return true;
}

// Copies the root's tensor to its slot, and from there to every other rank, a chunk at a time.
void Collectives::broadcast(char* data, size_t count, Type type, int root) {
  if (size_ == 1) return;
  const auto copy = kernels_.copy_for(count * item_size(type));
  stream_slots(
      {Collective::broadcast, type, {}, root, count, 0}, segment_.slot_bytes,
      [&](size_t at, size_t bytes) {
        if (rank_ == root) copy_out_(steps_.outgoing(), data + at, bytes);
      },
      [&](size_t at, size_t bytes) {
        if (rank_ != root) copy(data + at, steps_.incoming(root), bytes);
      });
}

// Copies each rank's tensor to its slot, from where the root reduces them, a chunk at a time.
void Collectives::reduce(char* out, char* in, size_t count, Type type, Op op, int root) {
  stream_slots(
      {Collective::reduce, type, op, root, count, 0}, segment_.slot_bytes,
      [&](size_t at, size_t bytes) {
        if (rank_ != root) copy_out_(steps_.outgoing(), in + at, bytes);
      },
      [&](size_t at, size_t bytes) {
        if (rank_ != root) return;
        for (int r = 0; r < size_; ++r) parts_[r] = r == rank_ ? in + at : steps_.incoming(r);
        kernels_.reduce(type, op, {parts_.data(), size_, bytes / item_size(type), out + at, 0});
      });
}

// Moves up to `total` bytes each way between every pair of ranks, with one step for each chunk. The
// caller has put the first chunks in its channels, and has begun the call.
//
// Terms: each pair of ranks has two channels, one of each rank, and swaps them at every step.
// `consume(at, channel)` uses the chunk that each peer r left in `channel(r)`, and refills that
// channel with the following chunk for r. A cache line thus changes cores once for each chunk that
// it carries, where a line of a slot goes there and back.
//
// Invariant: between two steps, each rank touches only one of a pair's two channels: the peer's if
// `borrowed`, and otherwise its own. Between calls, every rank has its own.
template <class Consume>
void Collectives::swap_channels(size_t total, Consume consume) {
  bool borrowed = false;
  const auto channel = [&](int r) {
    return borrowed ? segment_.channel(r, rank_) : segment_.channel(rank_, r);
  };
  for (size_t at = 0; at < total; at += segment_.channel_bytes) {
    if (at) steps_.step();
    borrowed = !borrowed;
    consume(at, channel);
  }
  // The channels must be handed back, because each peer starts its next call by filling its own.
  if (borrowed) steps_.step();
}

// Sends `source(r)` to each peer r and receives as much from it. `consume(at, bytes, next, channel)`
// is also told the length of this chunk and of the next.
template <class Source, class Consume>
void Collectives::swap_equal_shares(const Call& call, Source source, Consume consume) {
  const size_t total = bytes_of(call), chunk = segment_.channel_bytes;
  for (int r = 0; r < size_; ++r)
    if (r != rank_) kernels_.copy(segment_.channel(rank_, r), source(r), std::min(chunk, total));
  steps_.begin(call);
  swap_channels(total, [&](size_t at, auto channel) {
    const size_t bytes = std::min(chunk, total - at);
    consume(at, bytes, std::min(chunk, total - at - bytes), channel);
  });
}

// In the first step, each rank's slot holds the counts that it sends and then those that it expects.
void Collectives::all_to_all(const Span* out, const Span* in, Type type, Collective kind, int root) {
  const size_t width = item_size(type), chunk = segment_.channel_bytes;
  // Returns the length of the chunk of `span` that starts at byte `at`.
  const auto length = [&](const Span& span, size_t at) {
    return std::min(chunk, span.count * width - std::min(at, span.count * width));
  };
  auto* const counts = reinterpret_cast<uint64_t*>(steps_.outgoing());
  for (int r = 0; r < size_; ++r) {
    counts[r] = in[r].count, counts[size_ + r] = out[r].count;
    if (r != rank_ && in[r].count)
      kernels_.copy(segment_.channel(rank_, r), in[r].data, length(in[r], 0));
  }
  const Call call{kind, type, {}, root, 0, 0};
  steps_.begin(call);
  swap_channels(longest_matching_count(call) * width, [&](size_t at, auto channel) {
    for (int r = 0; r < size_; ++r) {
      const size_t held = length(out[r], at), next = length(in[r], at + chunk);
      char* const to = held ? out[r].data + at : nullptr;
      const auto copy_in = kernels_.copy_for(out[r].count * width);
      if (r == rank_) {
        if (held) copy_in(to, in[r].data + at, held);
        continue;
      }
      const char* const from = next ? in[r].data + at + chunk : nullptr;
      const size_t both = std::min(held, next);
      if (both) kernels_.refill({channel(r), to, from, both});
      if (both < held) copy_in(to + both, channel(r) + both, held - both);
      if (both < next) copy_out_(channel(r) + both, from + both, next - both);
    }
  });
}

// Returns the most elements that any rank sends to one in an all-to-all that has just begun. If a
// rank expects another count than it is sent, every rank throws, and the group stays usable.
uint64_t Collectives::longest_matching_count(const Call& call) const {
  const auto counts = [&](int r) { return reinterpret_cast<const uint64_t*>(steps_.incoming(r)); };
  uint64_t longest = 0;
  for (int from = 0; from < size_; ++from) {
    for (int to = 0; to < size_; ++to) {
      const uint64_t sent = counts(from)[to], expected = counts(to)[size_ + from];
      longest = std::max(longest, sent);
      if (sent == expected) continue;
      throw Error(ErrorKind::mismatch,
                  std::string("the ranks disagree: in ") +
                      kCollectiveNames[static_cast<int>(call.collective)] + ", " +
                      segment_.name(from) + " sends " + std::to_string(sent) + " x " +
                      kTypeNames[static_cast<int>(call.type)] + " to " + segment_.name(to) +
                      ", which expects " + std::to_string(expected) +
                      "; give both the same size for that part");
    }
  }
  return longest;
}

// Sends shares that are larger than a channel through the channels. Smaller ones go through the
// slots, each of which is cut into one chunk for every receiver.
void Collectives::reduce_scatter(char* out, char* const* in, size_t count, Type type, Op op) {
  const Call call{Collective::reduce_scatter, type, op, 0, count, 0};
  if (size_ > 1 && bytes_of(call) > segment_.channel_bytes) {
    return swap_equal_shares(
        call, [&](int r) { return in[r]; },
        [&](size_t at, size_t bytes, size_t next, auto channel) {
          for (int r = 0; r < size_; ++r) parts_[r] = r == rank_ ? in[r] + at : channel(r);
          const auto refill_of = [&](int r) {
            return Refill{channel(r % size_), nullptr, in[r % size_] + at + bytes, next};
          };
          kernels_.reduce(type, op, {parts_.data(), size_, bytes / item_size(type), out + at,
                                     peer_mask(), refill_of(rank_ + 1)});
          for (int r = 2; r < size_; ++r) kernels_.refill(refill_of(rank_ + r));
        });
  }
  const size_t chunk = segment_.slot_bytes / size_ / kLine * kLine;
  stream_slots(
      call, chunk,
      [&](size_t at, size_t bytes) {
        for (int r = 0; r < size_; ++r)
          if (r != rank_) kernels_.copy(steps_.outgoing() + r * chunk, in[r] + at, bytes);
      },
      [&](size_t at, size_t bytes) {
        for (int r = 0; r < size_; ++r)
          parts_[r] = r == rank_ ? in[r] + at : steps_.incoming(r) + rank_ * chunk;
        kernels_.reduce(type, op, {parts_.data(), size_, bytes / item_size(type), out + at, 0});
      });
}

void Collectives::all_gather(char* const* out, const char* in, size_t count, Type type) {
  const Call call{Collective::all_gather, type, {}, 0, count, 0};
  if (size_ == 1 && out[0] == in) return;
  // Channels help only between two ranks. With more, one write to a slot serves every peer.
  if (size_ == 2 && bytes_of(call) > segment_.channel_bytes) {
    const int peer = 1 - rank_;
    return swap_equal_shares(
        call, [&](int) { return in; },
        [&](size_t at, size_t bytes, size_t next, auto channel) {
          if (out[rank_] != in) kernels_.copy(out[rank_] + at, in + at, bytes);
          const Refill refill{channel(peer), out[peer] + at, in + at + bytes, next};
          kernels_.refill(refill);
          drain(refill, bytes);
        });
  }
  stream_slots(
      call, segment_.slot_bytes,
      [&](size_t at, size_t bytes) { kernels_.copy(steps_.outgoing(), in + at, bytes); },
      [&](size_t at, size_t bytes) {
        for (int r = 0; r < size_; ++r)
          if (r != rank_ || out[r] != in) kernels_.copy(out[r] + at, steps_.incoming(r), bytes);
      });
}

// Takes two steps: one to compare the calls, and one to share each rank's error text, which is
// empty on success.
std::shared_ptr<Buffer> Collectives::allocate(size_t count, Type type, bool fits) {
  steps_.begin({Collective::allocate, type, {}, 0, count, 0});
  const size_t bytes = round_up_to_pages(count * item_size(type));
  const uint64_t offset = segment_.claim_range(bytes);
  std::shared_ptr<Buffer> buffer;
  std::string problem;
  try {
    if (fits) buffer = std::make_shared<Buffer>(segment_.fd(), offset, bytes, rank_, size_);
    else problem = "has too little free memory for " + std::to_string(bytes) + " bytes per rank";
  } catch (const Error& error) {
    problem = error.what();
  }
  std::snprintf(steps_.outgoing(), segment_.slot_bytes, "%s", problem.c_str());
  steps_.step();
  for (int r = 0; r < size_; ++r)
    if (*steps_.incoming(r))
      throw Error(ErrorKind::memory, "allocate: " + segment_.name(r) + " " + steps_.incoming(r) +
                                       "; ask for less, or use an ordinary tensor");
  for (auto it = buffers_.begin(); it != buffers_.end();)
    it = it->second.expired() ? buffers_.erase(it) : std::next(it);
  buffers_[buffer->part(rank_)] = buffer;
  return buffer;
}

// Returns the shared buffer that contains all of the given bytes, or null if there is none.
std::shared_ptr<Buffer> Collectives::buffer_holding(const char* data, size_t bytes) const {
  auto after = buffers_.upper_bound(data);
  if (after == buffers_.begin()) return nullptr;
  auto buffer = std::prev(after)->second.lock();
  bool inside = buffer && data + bytes <= buffer->part(rank_) + buffer->part_bytes;
  return inside ? buffer : nullptr;
}

}  // namespace gradwire
