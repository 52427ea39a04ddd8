// The memory that a host's ranks share: one memfd, with a region for each rank.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <vector>

#include "failure.hpp"
#include "kernels.hpp"

namespace gradwire {

// Processors fetch lines in pairs, so flags are kept two lines apart.
inline constexpr size_t kApart = 2 * kLine;

constexpr size_t round_up(size_t n, size_t to) { return (n + to - 1) / to * to; }

enum class Collective : uint8_t {
  barrier, all_reduce, broadcast, reduce_scatter, all_gather, allocate
};

// What a rank believes the group is doing.
struct Call {
  Collective collective;
  Type type;
  Op op;
  int32_t root;
  uint64_t count;
  uint64_t place;  // of the tensor among the engine's buffers; 0 for an ordinary one
};

enum class State : uint32_t { open, closed, failed };

struct Header {
  // Twice the steps taken, plus 1 once the next is on its way. The calls share the flag's line so
  // that one miss fetches both.
  alignas(kApart) std::atomic<uint32_t> step;
  Call calls[2];
  alignas(kApart) std::atomic<uint32_t> step_sleepers;
  // Rung by any peer that changes one of this rank's rings.
  alignas(kApart) std::atomic<uint32_t> bell;
  std::atomic<uint32_t> bell_sleepers;
  alignas(kApart) std::atomic<State> state;
  Fault fault;
  char reason[2000];
};

// Bytes written to and read from one direction of one pair. The data follows.
struct Ring {
  alignas(kApart) std::atomic<uint64_t> written;
  alignas(kApart) std::atomic<uint64_t> read;
  char* data() { return reinterpret_cast<char*>(this + 1); }
};

// One equal part per rank, of which this rank has reserved its own.
class Mapping {
 public:
  Mapping(int fd, uint64_t offset, size_t part_bytes, int rank, int size);
  ~Mapping();
  Mapping(const Mapping&) = delete;

  char* part(int rank) const { return base_ + rank * part_bytes; }
  // Gives this rank's pages back to the system. The peers must be done with them.
  void discard() const;

  const uint64_t offset;
  const size_t part_bytes;

 private:
  const int rank_, size_;
  const pid_t owner_;
  char* base_;
};

class Segment {
 public:
  // Takes over `fd`. `names` are the ranks' numbers in the user's group, for messages.
  Segment(int fd, int rank, std::vector<int> names, size_t chunk_bytes);

  Header& header(int r) const { return *reinterpret_cast<Header*>(mapping_.part(r)); }
  char* slot(int r, uint32_t step) const {
    return mapping_.part(r) + kHeaderBytes + (step & 1) * slot_bytes;
  }
  char* lane(int from, int to) const {
    return slot(from, 0) + 2 * slot_bytes + other(from, to) * lane_stride();
  }
  // A lane's two halves, taken in turn, lie apart for the same reason as lanes do.
  char* half(int from, int to, size_t turn) const {
    return lane(from, to) + (turn & 1) * (lane_stride() / 2);
  }
  Ring& ring(int from, int to) const {
    char* rings = slot(from, 0) + 2 * slot_bytes + (size - 1) * lane_stride();
    return *reinterpret_cast<Ring*>(rings + other(from, to) * (sizeof(Ring) + ring_bytes));
  }

  std::string name(int r) const { return rank_name(names_[r]); }
  bool alive(int r) const;
  // A child made by fork holds a copy of these objects, and must leave the group alone.
  bool forked() const;

  // The offset in the file of the next buffer; every rank gets the same one.
  uint64_t claim(size_t part_bytes);
  int fd() const { return file_.fd; }

 private:
  struct File {
    int fd;
    ~File();
  } file_;

 public:
  const int rank, size;
  const size_t slot_bytes, lane_bytes, ring_bytes;

 private:
  static constexpr size_t kHeaderBytes = 4096;
  static_assert(sizeof(Header) <= kHeaderBytes);
  static int other(int from, int to) { return to - (to > from); }
  // The gap keeps a prefetch past the end of one lane from stealing the next from its user.
  size_t lane_stride() const { return lane_bytes + 2048; }

  const std::vector<int> names_;
  const pid_t owner_;
  Mapping mapping_;
  uint64_t end_;
};

size_t whole_pages(size_t bytes);

}  // namespace gradwire
