// Lays out the memory that the ranks of one host share. It is one memfd, which every rank maps
// whole.
//
// Each rank has one region of the file, which holds, in this order:
// - a header, with the rank's progress and state;
// - two slots, which the rank writes and all of its peers read;
// - one channel for each peer: a staging buffer that the two ranks hand back and forth during a
//   large collective;
// - one ring buffer for each peer, for the point-to-point messages that the rank sends to it.
//
// The buffers of `Collectives::allocate` follow the last region. Throughout the core, `size` is the
// number of ranks on the host, and `r` is one of them.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <vector>

#include "error.hpp"
#include "kernels.hpp"

namespace gradwire {

// The alignment that prevents false sharing. Processors fetch cache lines in pairs, so data that
// different cores write is kept two lines apart.
inline constexpr size_t kLinePair = 2 * kLine;

constexpr size_t round_up(size_t n, size_t to) { return (n + to - 1) / to * to; }

enum class Collective : uint8_t {
  barrier, all_reduce, broadcast, reduce_scatter, all_gather, allocate, reduce, all_to_all, gather,
  scatter
};
// Python takes a name's position in this list as its code, so it must keep the order of the enum.
inline constexpr const char* kCollectiveNames[] = {
    "barrier",  "all_reduce", "broadcast",  "reduce_scatter", "all_gather",
    "allocate", "reduce",     "all_to_all", "gather",         "scatter"};

// Describes the collective that a rank has called, so that the ranks can check that they agree.
struct Call {
  Collective collective;
  Type type;
  Op op;
  int32_t root;
  uint64_t count;
  // Identifies the shared buffer that holds the tensor, and where in it. It is 0 for any other
  // tensor.
  uint64_t buffer_offset;
};

// Says whether a rank still takes part in the group. A rank never returns to `open`.
enum class State : uint32_t { open, closed, failed };

// Holds what a rank publishes about itself, and the words on which threads sleep.
struct Header {
  // Twice the number of steps that the rank has taken, plus 1 once it has announced the next.
  // `calls` is indexed by the parity of the step, and shares this cache line so that one miss
  // fetches both.
  alignas(kLinePair) std::atomic<uint32_t> step;
  Call calls[2];
  alignas(kLinePair) std::atomic<uint32_t> step_sleepers;
  // A counter that a peer increments whenever it changes a ring to or from this rank.
  alignas(kLinePair) std::atomic<uint32_t> doorbell;
  std::atomic<uint32_t> doorbell_sleepers;
  // `error_kind` and `reason` say why the rank failed, and are written before `state` changes.
  alignas(kLinePair) std::atomic<State> state;
  ErrorKind error_kind;
  char reason[2000];
};

// Heads the ring buffer for one direction of one pair of ranks, whose data follows it in memory.
// The counters are the total bytes that the sender has written and the receiver has read.
struct Ring {
  alignas(kLinePair) std::atomic<uint64_t> written;
  alignas(kLinePair) std::atomic<uint64_t> read;
  char* data() { return reinterpret_cast<char*>(this + 1); }
};

// Maps a range of the file that has one equal part for each rank, and reserves the pages of this
// rank's part.
class Mapping {
 public:
  Mapping(int fd, uint64_t offset, size_t part_bytes, int rank, int size);
  ~Mapping();
  Mapping(const Mapping&) = delete;

  char* part(int rank) const { return base_ + rank * part_bytes; }
  // Gives this rank's pages back to the system. The peers must be done with them. In a forked child
  // it does nothing.
  void discard() const;

  const uint64_t offset;
  const size_t part_bytes;

 private:
  const int rank_, size_;
  const pid_t owner_;
  char* base_;
};

// Owns the shared file, and finds each rank's header, slots, channels and rings in it.
class Segment {
 public:
  // Takes ownership of `fd`. `user_ranks` holds each rank's number in the user's group, which error
  // messages show. `chunk_bytes` sets the size of slots, channels and rings.
  Segment(int fd, int rank, std::vector<int> user_ranks, size_t chunk_bytes);

  Header& header(int r) const { return *reinterpret_cast<Header*>(mapping_.part(r)); }
  // Returns the slot that rank `r` fills for `step`. The two slots alternate.
  char* slot(int r, uint32_t step) const {
    return mapping_.part(r) + kHeaderBytes + (step & 1) * slot_bytes;
  }
  // Returns the channel that belongs to rank `from` and that it shares with rank `to`.
  char* channel(int from, int to) const {
    return slot(from, 0) + 2 * slot_bytes + peer_index(from, to) * channel_stride();
  }
  // Returns the half of a channel that `turn` uses. The halves alternate, and have a gap between
  // them for the reason that `channel_stride` gives.
  char* channel_half(int from, int to, size_t turn) const {
    return channel(from, to) + (turn & 1) * (channel_stride() / 2);
  }
  Ring& ring(int from, int to) const {
    char* rings = slot(from, 0) + 2 * slot_bytes + (size - 1) * channel_stride();
    return *reinterpret_cast<Ring*>(rings + peer_index(from, to) * (sizeof(Ring) + ring_bytes));
  }

  std::string name(int r) const { return rank_name(user_ranks_[r]); }
  // Returns whether the process of rank `r`, which must be a peer, still exists.
  bool is_alive(int r) const;
  // Returns whether this process is a child made by fork. Such a child holds a copy of these
  // objects, and must leave the group alone.
  bool in_forked_child() const;

  // Sets aside the next range of the file for a shared buffer, and returns its offset. Every rank
  // gets the same offset, because all make the same calls.
  uint64_t claim_range(size_t part_bytes);
  int fd() const { return file_.fd; }

 private:
  // Closes the descriptor, even if the constructor of the segment throws.
  struct File {
    int fd;
    ~File();
  } file_;

 public:
  const int rank, size;
  const size_t slot_bytes, channel_bytes, ring_bytes;

 private:
  static constexpr size_t kHeaderBytes = 4096;
  static_assert(sizeof(Header) <= kHeaderBytes);
  // Returns the position of `to` among the peers of `from`, which leave out `from` itself.
  static int peer_index(int from, int to) { return to - (to > from); }
  // Returns the distance between two channels. It includes a gap, so that a prefetch past the end
  // of one channel does not take cache lines from the core that is using the next.
  size_t channel_stride() const { return channel_bytes + 2048; }

  const std::vector<int> user_ranks_;
  const pid_t owner_;
  Mapping mapping_;
  uint64_t end_;
};

// Rounds `bytes` up to a whole number of pages, and to at least one.
size_t round_up_to_pages(size_t bytes);

}  // namespace gradwire
