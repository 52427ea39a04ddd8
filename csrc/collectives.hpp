// Declares the collectives among the ranks of one host.
//
// Every rank gets the same bits, because reductions combine the ranks' values in rank order.
// segment.hpp defines slots and channels, step_barrier.hpp defines steps, and each algorithm is
// explained above its definition in collectives.cpp.
#pragma once

#include <map>

#include "outgoing_copy.hpp"
#include "step_barrier.hpp"

namespace gradwire {

// Holds tensor memory that every rank has mapped, and frees this rank's part when it is destroyed.
struct Buffer : Mapping {
  using Mapping::Mapping;
  ~Buffer() { discard(); }
};

// Locates the elements that go to one rank, or come from it.
struct Span {
  char* data;
  uint64_t count;
};

// Runs one rank's side of each collective, with the algorithm that suits the tensor's size. `count`
// is always in elements. Only one thread may call it at a time.
class Collectives {
 public:
  Collectives(Segment& segment, Waiter& waiter, const Kernels& kernels)
      : segment_(segment), steps_(segment, waiter), kernels_(kernels), copy_out_(kernels),
        rank_(segment.rank), size_(segment.size), parts_(size_) {}

  bool wait_for_peers(double seconds) { return steps_.wait_for_peers(seconds); }
  void barrier();
  void all_reduce(char* data, size_t count, Type type, Op op);
  void broadcast(char* data, size_t count, Type type, int root);
  // Reduces `in` of all ranks into `out` of the root, which may be its `in`. No other `out` is used.
  void reduce(char* out, char* in, size_t count, Type type, Op op, int root);
  // Reduces `in[r]` of all ranks into `out` of rank r. Each `in[r]` has `count` elements.
  void reduce_scatter(char* out, char* const* in, size_t count, Type type, Op op);
  // Copies `in` of rank r, which has `count` elements, into `out[r]` of all ranks.
  void all_gather(char* const* out, const char* in, size_t count, Type type);
  // Copies `in[r]` to rank r, and fills `out[r]` from it. None may overlap an `out`. A gather or a
  // scatter is such a call in which most counts are 0; `kind` and `root` only have to agree.
  void all_to_all(const Span* out, const Span* in, Type type, Collective kind, int root);
  // Allocates a shared buffer, which `all_reduce` can reduce with no copy. It throws on every rank
  // if it fails on one, or if one passes `fits = false`.
  std::shared_ptr<Buffer> allocate(size_t count, Type type, bool fits);

 private:
  template <class Consume>
  void swap_channels(size_t total, Consume consume);
  template <class Source, class Consume>
  void swap_equal_shares(const Call& call, Source source, Consume consume);
  uint64_t longest_matching_count(const Call& call) const;
  // Returns the `Reduction::peer_cached` mask that selects every rank but this one.
  uint64_t peer_mask() const { return ~(uint64_t{1} << rank_ % 64); }
  void drain(const Refill& refill, size_t held) const;
  void reduce_small(char* data, const Call& call);
  void reduce_through_channels(char* data, const Call& call);
  bool reduce_in_place(const Buffer& buffer, char* data, Call call);
  std::shared_ptr<Buffer> buffer_holding(const char* data, size_t bytes) const;
  template <class Write, class Read>
  void stream_slots(const Call& call, size_t chunk, Write write, Read read);

  Segment& segment_;
  StepBarrier steps_;
  const Kernels& kernels_;
  // It serves the collectives in which data flows only one way between two ranks.
  OutgoingCopy copy_out_;
  const int rank_, size_;
  // The inputs of the current reduction, by rank. It is a member so that no call allocates it.
  std::vector<char*> parts_;
  // The shared buffers, by the address of this rank's part.
  std::map<const char*, std::weak_ptr<Buffer>> buffers_;
};

}  // namespace gradwire
