#include "segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace gradwire {
namespace {

// A rank's lanes together, and its rings together, hold at most this many chunks. That bounds
// the memory of a rank however many peers it has.
constexpr size_t kChunksPerRank = 8;

size_t per_peer(size_t wanted, size_t chunk_bytes, int size) {
  size_t share = kChunksPerRank * chunk_bytes / std::max(size - 1, 1);
  return std::max(std::min(wanted, share) / kApart * kApart, kApart);
}

Failure no_memory(const char* action, size_t bytes, int error) {
  return {Fault::memory, std::string("cannot ") + action + " " + std::to_string(bytes) +
                             " bytes of shared memory: " + std::generic_category().message(error)};
}

// A rank holds a record lock on the byte with its number. The kernel drops it when the process
// ends. Unlike a socket it is not inherited by forked data loaders, and unlike a process id it
// means the same in every PID namespace.
struct flock lifeline(int rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

size_t whole_pages(size_t bytes) {
  return round_up(std::max<size_t>(bytes, 1), static_cast<size_t>(sysconf(_SC_PAGESIZE)));
}

Mapping::Mapping(int fd, uint64_t offset, size_t part_bytes, int rank, int size)
    : offset(offset), part_bytes(part_bytes), rank_(rank), size_(size), owner_(getpid()) {
  void* base = mmap(nullptr, part_bytes * size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
  if (base == MAP_FAILED) throw no_memory("map", part_bytes * size, errno);
  base_ = static_cast<char*>(base);
  // Reserved now, a lack of pages is an error rather than a bus error later. Each rank reserves
  // its own, which puts them on its NUMA node. A signal undoes the call it interrupts, so a
  // profiler's timer would never let one large call finish.
  constexpr size_t piece = 2 << 20;
  for (size_t at = 0; at < part_bytes;) {
    size_t bytes = std::min(piece, part_bytes - at);
    if (fallocate(fd, 0, offset + rank * part_bytes + at, bytes) == 0) {
      at += bytes;
    } else if (int error = errno; error != EINTR) {
      discard();
      munmap(base_, part_bytes * size);
      throw no_memory("reserve", part_bytes, error);
    }
  }
}

Mapping::~Mapping() { munmap(base_, part_bytes * size_); }

void Mapping::discard() const {
  if (getpid() == owner_) madvise(part(rank_), part_bytes, MADV_REMOVE);
}

Segment::File::~File() { close(fd); }

Segment::Segment(int fd, int rank, std::vector<int> names, size_t chunk_bytes)
    : file_{fd},
      rank(rank),
      size(static_cast<int>(names.size())),
      slot_bytes(round_up(std::max(chunk_bytes, size * kLine), kApart)),
      lane_bytes(per_peer(chunk_bytes, chunk_bytes, size)),
      ring_bytes(per_peer(2 * chunk_bytes, chunk_bytes, size)),
      names_(std::move(names)),
      owner_(getpid()),
      mapping_(fd, 0,
               whole_pages(kHeaderBytes + 2 * slot_bytes +
                           (size - 1) * (lane_stride() + sizeof(Ring) + ring_bytes)),
               rank, size),
      end_(mapping_.part_bytes * size) {
  struct flock lock = lifeline(rank);
  if (fcntl(fd, F_SETLK, &lock) != 0) throw no_memory("lock", 1, errno);
}

bool Segment::alive(int r) const {
  struct flock lock = lifeline(r);
  return fcntl(file_.fd, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

bool Segment::forked() const { return getpid() != owner_; }

uint64_t Segment::claim(size_t part_bytes) {
  uint64_t offset = end_;
  end_ += part_bytes * size;
  return offset;
}

}  // namespace gradwire
