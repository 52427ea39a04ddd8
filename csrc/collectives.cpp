#include "collectives.hpp"

#include <algorithm>
#include <cstring>

namespace gradwire {
namespace {

// Up to this many bytes read from the peers, a second wait costs more than summing everything.
constexpr size_t kSmallBytes = 8192;

// A chunk is this much short of a power of two. AMD's Zen confuses lines that are exactly 2 MiB
// and 64 KiB apart, which made an all-reduce of 4 MiB three times as slow.
constexpr size_t kSkew = 4096;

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

// Rank r sums slice r, half a lane at a time. Lane (p, r) carries p's piece to r; r writes the
// sum over it; p takes the sum out and puts a later piece in. Each cache line thus changes cores
// twice, where a separate slot for the answer would move it four times. In every step, one half
// of the lane is r's and the other is p's. Between calls, both are p's.
void Collectives::reduce_through_lanes(char* data, const Call& call) {
  const Slices slices(bytes_of(call), size_);
  const size_t half = segment_.lane_bytes / 2, chunk = half > 2 * kSkew ? half - kSkew : half;
  const size_t turns = (slices.each + chunk - 1) / chunk;
  const auto piece = [&](int r, size_t turn) { return data + slices.start(r, turn * chunk); };
  const auto length = [&](int r, size_t turn) { return slices.length(r, turn * chunk, chunk); };
  for (int r = 0; r < size_; ++r)
    if (r != rank_) kernels_.copy(segment_.half(rank_, r, 0), piece(r, 0), length(r, 0));
  steps_.begin(call);
  // Ranks that offered a buffer of the engine have only now learnt that they must stage it.
  for (int r = 0; r < size_; ++r) {
    if (steps_.call_of(r).place == 0) continue;
    steps_.begin(call);
    break;
  }
  for (size_t turn = 0; turn <= turns; ++turn) {
    if (turn) steps_.step();
    Swap last{};
    for (int r = 0; r < size_; ++r) {
      parts_[r] = r == rank_ ? piece(r, turn) : segment_.half(r, rank_, turn);
      if (r == rank_) continue;
      kernels_.swap(last);
      last = {segment_.half(rank_, r, turn + 1), turn ? piece(r, turn - 1) : nullptr,
              piece(r, turn + 1), length(r, turn + 1)};
      if (turn) drain(last, length(r, turn - 1));
    }
    const size_t count = length(rank_, turn) / width(call.type);
    kernels_.reduce(call.type, call.op, {parts_.data(), size_, count, nullptr, peers(), last});
  }
}

// Near the end, a lane holds more than there is to put in its place.
void Collectives::drain(const Swap& swap, size_t held) const {
  kernels_.copy(swap.result + swap.bytes, swap.lane + swap.bytes, held - swap.bytes);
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

// Each pair of ranks trades its two lanes at every step. `take(at, bytes, next, lane)` uses what
// the peers left in `lane(r)`, and refills it with the `next` bytes of `from(r)`. So a cache line
// changes cores once for each load that it carries, where a slot's goes there and back.
template <class From, class Take>
void Collectives::trade(const Call& call, From from, Take take) {
  const size_t total = bytes_of(call), chunk = segment_.lane_bytes;
  for (int r = 0; r < size_; ++r)
    if (r != rank_) kernels_.copy(segment_.lane(rank_, r), from(r), std::min(chunk, total));
  bool borrowed = false;
  const auto lane = [&](int r) {
    return borrowed ? segment_.lane(r, rank_) : segment_.lane(rank_, r);
  };
  for (size_t at = 0; at < total; at += chunk) {
    at == 0 ? steps_.begin(call) : steps_.step();
    borrowed = !borrowed;
    const size_t bytes = std::min(chunk, total - at);
    take(at, bytes, std::min(chunk, total - at - bytes), lane);
  }
  if (borrowed) steps_.step();  // the peers' next call starts by filling their own
}

void Collectives::reduce_scatter(char* out, char* const* in, size_t count, Type type, Op op) {
  const Call call{Collective::reduce_scatter, type, op, 0, count, 0};
  if (size_ > 1 && bytes_of(call) > segment_.lane_bytes) {
    return trade(
        call, [&](int r) { return in[r]; },
        [&](size_t at, size_t bytes, size_t next, auto lane) {
          for (int r = 0; r < size_; ++r) parts_[r] = r == rank_ ? in[r] + at : lane(r);
          const auto refill = [&](int r) {
            return Swap{lane(r % size_), nullptr, in[r % size_] + at + bytes, next};
          };
          kernels_.reduce(type, op, {parts_.data(), size_, bytes / width(type), out + at, peers(),
                                     refill(rank_ + 1)});
          for (int r = 2; r < size_; ++r) kernels_.swap(refill(rank_ + r));
        });
  }
  const size_t chunk = segment_.slot_bytes / size_ / kLine * kLine;
  stream(
      call, chunk,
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
  const Call call{Collective::all_gather, type, {}, 0, count, 0};
  // With more ranks, one write to a slot serves them all.
  if (size_ == 2 && bytes_of(call) > segment_.lane_bytes) {
    const int peer = 1 - rank_;
    return trade(
        call, [&](int) { return in; },
        [&](size_t at, size_t bytes, size_t next, auto lane) {
          if (out[rank_] != in) kernels_.copy(out[rank_] + at, in + at, bytes);
          const Swap swap{lane(peer), out[peer] + at, in + at + bytes, next};
          kernels_.swap(swap);
          drain(swap, bytes);
        });
  }
  stream(
      call, segment_.slot_bytes,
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
