// The collectives of one host. Every rank gets the same bits: sums run in rank order.
#pragma once

#include <map>

#include "lockstep.hpp"

namespace gradwire {

// One rank's part of memory that every rank has mapped.
struct Buffer : Mapping {
  using Mapping::Mapping;
  ~Buffer() { discard(); }
};

class Collectives {
 public:
  Collectives(Segment& segment, Watch& watch, const Kernels& kernels)
      : segment_(segment), steps_(segment, watch), kernels_(kernels),
        rank_(segment.rank), size_(segment.size), parts_(size_) {}

  bool wait_for_peers(double patience) { return steps_.wait_for_peers(patience); }
  void barrier();
  void all_reduce(char* data, size_t count, Type type, Op op);
  void broadcast(char* data, size_t count, Type type, int root);
  // In both, the list has one share of `count` elements for each rank.
  void reduce_scatter(char* out, char* const* in, size_t count, Type type, Op op);
  void all_gather(char* const* out, const char* in, size_t count, Type type);
  // Fails on every rank if it fails on one, or if one passes `fits = false`.
  std::shared_ptr<Buffer> allocate(size_t count, Type type, bool fits);

 private:
  template <class From, class Take>
  void trade(const Call& call, From from, Take take);
  // For `Reduction::hot`.
  uint64_t peers() const { return ~(uint64_t{1} << rank_ % 64); }
  void drain(const Swap& swap, size_t held) const;
  void reduce_small(char* data, const Call& call);
  void reduce_through_lanes(char* data, const Call& call);
  bool reduce_in_place(const Buffer& buffer, char* data, Call call);
  std::shared_ptr<Buffer> buffer_holding(const char* data, size_t bytes) const;
  template <class Write, class Read>
  void stream(const Call& call, size_t chunk, Write write, Read read);

  Segment& segment_;
  Lockstep steps_;
  const Kernels& kernels_;
  const int rank_, size_;
  std::vector<char*> parts_;
  std::map<const char*, std::weak_ptr<Buffer>> buffers_;
};

}  // namespace gradwire
