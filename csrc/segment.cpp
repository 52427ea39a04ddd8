// Maps, reserves and locks the shared file that segment.hpp lays out.
#include "segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace gradwire {
namespace {

// All of a rank's channels together hold at most this many chunks, and so do all of its rings. That
// bounds the memory of a rank however many peers it has.
constexpr size_t kChunksPerRank = 8;

// Returns the size of one channel or ring: `wanted`, or less if there are many peers.
size_t bytes_per_peer(size_t wanted, size_t chunk_bytes, int size) {
  size_t share = kChunksPerRank * chunk_bytes / std::max(size - 1, 1);
  return std::max(std::min(wanted, share) / kLinePair * kLinePair, kLinePair);
}

Error memory_error(const char* action, size_t bytes, int error) {
  return {ErrorKind::memory, std::string("cannot ") + action + " " + std::to_string(bytes) +
                             " bytes of shared memory: " + std::generic_category().message(error)};
}

// Describes the record lock that a rank holds, on the byte with its number, to show that it is
// alive. The kernel drops the lock when the process ends. Unlike a socket it is not inherited by
// forked data loaders, and unlike a process id it means the same in every PID namespace.
struct flock liveness_lock(int rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

size_t round_up_to_pages(size_t bytes) {
  return round_up(std::max<size_t>(bytes, 1), static_cast<size_t>(sysconf(_SC_PAGESIZE)));
}

Mapping::Mapping(int fd, uint64_t offset, size_t part_bytes, int rank, int size)
    : offset(offset), part_bytes(part_bytes), rank_(rank), size_(size), owner_(getpid()) {
  void* base = mmap(nullptr, part_bytes * size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
  if (base == MAP_FAILED) throw memory_error("map", part_bytes * size, errno);
  base_ = static_cast<char*>(base);
  // Reserving the pages here makes a lack of memory an error, rather than a bus error later. Each
  // rank reserves its own, which puts them on its NUMA node. It does so in pieces, because a signal
  // undoes the call that it interrupts, so a profiler's timer would never let one large call
  // finish.
  constexpr size_t piece = 2 << 20;
  for (size_t at = 0; at < part_bytes;) {
    size_t bytes = std::min(piece, part_bytes - at);
    if (fallocate(fd, 0, offset + rank * part_bytes + at, bytes) == 0) {
      at += bytes;
    } else if (int error = errno; error != EINTR) {
      discard();
      munmap(base_, part_bytes * size);
      throw memory_error("reserve", part_bytes, error);
    }
  }
}

Mapping::~Mapping() { munmap(base_, part_bytes * size_); }

void Mapping::discard() const {
  if (getpid() == owner_) madvise(part(rank_), part_bytes, MADV_REMOVE);
}

Segment::File::~File() { close(fd); }

Segment::Segment(int fd, int rank, std::vector<int> user_ranks, size_t chunk_bytes)
    : file_{fd},
      rank(rank),
      size(static_cast<int>(user_ranks.size())),
      slot_bytes(round_up(std::max(chunk_bytes, size * kLine), kLinePair)),
      channel_bytes(bytes_per_peer(chunk_bytes, chunk_bytes, size)),
      ring_bytes(bytes_per_peer(2 * chunk_bytes, chunk_bytes, size)),
      user_ranks_(std::move(user_ranks)),
      owner_(getpid()),
      mapping_(fd, 0,
               round_up_to_pages(kHeaderBytes + 2 * slot_bytes +
                                 (size - 1) * (channel_stride() + sizeof(Ring) + ring_bytes)),
               rank, size),
      end_(mapping_.part_bytes * size) {
  struct flock lock = liveness_lock(rank);
  if (fcntl(fd, F_SETLK, &lock) != 0) throw memory_error("lock", 1, errno);
}

bool Segment::is_alive(int r) const {
  struct flock lock = liveness_lock(r);
  return fcntl(file_.fd, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

bool Segment::in_forked_child() const { return getpid() != owner_; }

uint64_t Segment::claim_range(size_t part_bytes) {
  uint64_t offset = end_;
  end_ += part_bytes * size;
  return offset;
}

}  // namespace gradwire
