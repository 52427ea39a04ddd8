#include "collectives.hpp"

#include <algorithm>
#include <cstring>

namespace gradwire {
namespace {

// Up to this many bytes read from the peers, a second wait costs more than summing everything.
constexpr size_t kSmallBytes = 8192;

size_t width(Type type) { return kTypeBytes[static_cast<int>(type)]; }
size_t bytes_of(const Call& call) { return call.count * width(call.type); }

// Cuts `bytes` into one slice per rank, on cache lines. The last ones may be short or empty.
struct Slices {
  Slices(size_t bytes, int size) : bytes(bytes), each(round_up((bytes + size - 1) / size, kLine)) {}
  size_t start(int r, size_t at = 0) const { return std::min(r * each + std::min(at, each), bytes); }
  size_t length(int r, size_t at, size_t most) const { return start(r, at + most) - start(r, at); }
  size_t bytes, each;
};

}  // namespace

void Collectives::barrier() { steps_.begin({Collective::barrier, {}, {}, 0, 0, 0}); }

// One step per chunk: `write(at, bytes)` fills this rank's slot, `read` uses the peers' slots.
template <class Write, class Read>
void Collectives::stream(const Call& call, size_t chunk, Write write, Read read) {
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
  if (!buffer || !reduce_in_place(*buffer, data, call)) reduce_through_lanes(data, call);
}

// One wait, then every rank sums everything.
void Collectives::reduce_small(char* data, const Call& call) {
  stream(
      call, segment_.slot_bytes,
      [&](size_t at, size_t bytes) { kernels_.copy(steps_.outgoing(), data + at, bytes); },
      [&](size_t at, size_t bytes) {
        for (int r = 0; r < size_; ++r) parts_[r] = r == rank_ ? data + at : steps_.incoming(r);
        kernels_.reduce(call.type, call.op,
                        {parts_.data(), size_, bytes / width(call.type), data + at, 0});
      });
}

// Rank r sums slice r, a lane's worth at a time. Lane (p, r) carries p's piece to r; r writes
// the sum over it; p takes the sum out and puts its next piece in, in one pass. Each cache line
// thus changes cores twice, where a separate slot for the answer would move it four times.
// A lane belongs to r between a chunk's two steps, and to p at all other times.
void Collectives::reduce_through_lanes(char* data, const Call& call) {
  const Slices slices(bytes_of(call), size_);
  const size_t chunk = segment_.lane_bytes;
  for (int r = 0; r < size_; ++r)
    if (r != rank_)
      kernels_.copy(segment_.lane(rank_, r), data + slices.start(r), slices.length(r, 0, chunk));
  steps_.begin(call);
  // Ranks that offered a buffer of the engine have only now learnt that they must stage it.
  for (int r = 0; r < size_; ++r) {
    if (steps_.call_of(r).place == 0) continue;
    steps_.begin(call);
    break;
  }
  for (size_t at = 0; at < slices.each; at += chunk) {
    if (at) steps_.step();
    for (int r = 0; r < size_; ++r)
      parts_[r] = r == rank_ ? data + slices.start(r, at) : segment_.lane(r, rank_);
    size_t count = slices.length(rank_, at, chunk) / width(call.type);
    kernels_.reduce(call.type, call.op,
                    {parts_.data(), size_, count, nullptr, ~(uint64_t{1} << rank_ % 64)});
    steps_.step();
    for (int r = 0; r < size_; ++r) {
      if (r == rank_) continue;
      char *lane = segment_.lane(rank_, r), *piece = data + slices.start(r, at);
      size_t done = slices.length(r, at, chunk), next = slices.length(r, at + chunk, chunk);
      kernels_.swap(lane, piece, piece + done, next);
      kernels_.copy(piece + next, lane + next, done - next);
    }
  }
}

// Rank r sums slice r of every rank's buffer and writes the sum to all of them. False, with
// nothing changed, unless every rank passed the same place in the same allocation.
bool Collectives::reduce_in_place(const Buffer& buffer, char* data, Call call) {
  size_t offset = data - buffer.part(rank_);
  call.place = buffer.offset + offset;
  steps_.begin(call);
  for (int r = 0; r < size_; ++r)
    if (steps_.call_of(r).place != call.place) return false;
  const Slices slices(bytes_of(call), size_);
  for (int r = 0; r < size_; ++r) parts_[r] = buffer.part(r) + offset + slices.start(rank_);
  size_t count = slices.length(rank_, 0, slices.each) / width(call.type);
  kernels_.reduce(call.type, call.op, {parts_.data(), size_, count, nullptr, 0});
  steps_.step();
  steps_.confirm();
  return true;
}

void Collectives::broadcast(char* data, size_t count, Type type, int root) {
  stream(
      {Collective::broadcast, type, {}, root, count, 0}, segment_.slot_bytes,
      [&](size_t at, size_t bytes) {
        if (rank_ == root) kernels_.copy(steps_.outgoing(), data + at, bytes);
      },
      [&](size_t at, size_t bytes) {
        if (rank_ != root) kernels_.copy(data + at, steps_.incoming(root), bytes);
      });
}

void Collectives::reduce_scatter(char* out, char* const* in, size_t count, Type type, Op op) {
  const size_t chunk = segment_.slot_bytes / size_ / kLine * kLine;
  stream(
      {Collective::reduce_scatter, type, op, 0, count, 0}, chunk,
      [&](size_t at, size_t bytes) {
        for (int r = 0; r < size_; ++r)
          if (r != rank_) kernels_.copy(steps_.outgoing() + r * chunk, in[r] + at, bytes);
      },
      [&](size_t at, size_t bytes) {
        for (int r = 0; r < size_; ++r)
          parts_[r] = r == rank_ ? in[r] + at : steps_.incoming(r) + rank_ * chunk;
        kernels_.reduce(type, op, {parts_.data(), size_, bytes / width(type), out + at, 0});
      });
}

void Collectives::all_gather(char* const* out, const char* in, size_t count, Type type) {
  stream(
      {Collective::all_gather, type, {}, 0, count, 0}, segment_.slot_bytes,
      [&](size_t at, size_t bytes) { kernels_.copy(steps_.outgoing(), in + at, bytes); },
      [&](size_t at, size_t bytes) {
        for (int r = 0; r < size_; ++r)
          if (r != rank_ || out[r] != in) kernels_.copy(out[r] + at, steps_.incoming(r), bytes);
      });
}

std::shared_ptr<Buffer> Collectives::allocate(size_t count, Type type, bool fits) {
  steps_.begin({Collective::allocate, type, {}, 0, count, 0});
  const size_t bytes = whole_pages(count * width(type));
  const uint64_t offset = segment_.claim(bytes);
  std::shared_ptr<Buffer> buffer;
  std::string problem;
  try {
    if (fits) buffer = std::make_shared<Buffer>(segment_.fd(), offset, bytes, rank_, size_);
    else problem = "has too little free memory for " + std::to_string(bytes) + " bytes per rank";
  } catch (const Failure& failure) {
    problem = failure.what();
  }
  std::snprintf(steps_.outgoing(), segment_.slot_bytes, "%s", problem.c_str());
  steps_.step();
  for (int r = 0; r < size_; ++r)
    if (*steps_.incoming(r))
      throw Failure(Fault::memory, "allocate: " + segment_.name(r) + " " + steps_.incoming(r) +
                                       "; ask for less, or use an ordinary tensor");
  for (auto it = buffers_.begin(); it != buffers_.end();)
    it = it->second.expired() ? buffers_.erase(it) : std::next(it);
  buffers_[buffer->part(rank_)] = buffer;
  return buffer;
}

std::shared_ptr<Buffer> Collectives::buffer_holding(const char* data, size_t bytes) const {
  auto after = buffers_.upper_bound(data);
  if (after == buffers_.begin()) return nullptr;
  auto buffer = std::prev(after)->second.lock();
  bool inside = buffer && data + bytes <= buffer->part(rank_) + buffer->part_bytes;
  return inside ? buffer : nullptr;
}

}  // namespace gradwire
