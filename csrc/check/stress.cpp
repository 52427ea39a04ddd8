// Runs random collectives and messages on the core, and checks their results. `make sanitize` and
// `make arm` build it. Its ranks are threads, so that a sanitizer can see all of them at once.
//
// The thread sanitizer knows memory only by its address, so the linker wraps mmap to give every
// rank the same mapping. Record locks belong to a process, so the linker also wraps fcntl.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "../collectives.hpp"
#include "../point_to_point.hpp"

using namespace gradwire;

namespace {

// Records a mapping that all ranks share, so that it can be unmapped after the run.
struct SharedMapping {
  void* base;
  size_t bytes;
};
std::mutex mappings_mutex;
std::map<off_t, SharedMapping> mappings;

}  // namespace

extern "C" {
void* __real_mmap(void*, size_t, int, int, int, off_t);
int __real_munmap(void*, size_t);

void* __wrap_mmap(void* at, size_t bytes, int protection, int flags, int fd, off_t offset) {
  std::lock_guard lock(mappings_mutex);
  if (!mappings.count(offset))
    mappings[offset] = {__real_mmap(at, bytes, protection, flags, fd, offset), bytes};
  return mappings[offset].base;
}
int __wrap_munmap(void*, size_t) { return 0; }
int __wrap_fcntl(int, int, ...) { return 0; }  // Every lock then looks held.
}

// These two are in tcp.cpp.
void check_tcp();
void check_hosts(const std::vector<Collectives*>& locals);

namespace {

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "wrong: %s\n", what);
  std::abort();
}

// Holds one rank's objects, as `Group` in module.cpp does.
struct Rank {
  Rank(int fd, int rank, std::vector<int> ids, size_t chunk, const Kernels& kernels)
      : rank(rank), size(static_cast<int>(ids.size())), segment(dup(fd), rank, ids, chunk),
        waiter(segment, [] {}, 60), p2p(segment, waiter, kernels),
        collectives(segment, waiter, kernels) {}
  const int rank, size;
  Segment segment;
  Waiter waiter;
  PointToPoint p2p;
  Collectives collectives;
};

// A tensor. It has no spare capacity, so that the address sanitizer sees any access past its end.
using Values = std::vector<int32_t>;
char* bytes(Values& values) { return reinterpret_cast<char*>(values.data()); }

// Returns the input of `rank` in `round`.
Values input_of(int rank, size_t count, int round) {
  Values values(count);
  std::iota(values.begin(), values.end(), 1000 * rank + round);
  return values;
}

// Returns the sum of all ranks' inputs in `round`.
Values sum_of(int size, size_t count, int round) {
  Values total(count);
  for (int r = 0; r < size; ++r)
    for (size_t i = 0; i < count; ++i) total[i] += 1000 * r + round + static_cast<int>(i);
  return total;
}

// All-reduces random bits with a random type, operator and alignment, and checks that every rank
// gets the same result. `common` draws the same numbers on all ranks, and `own` different ones.
void reduce_random_bits(Rank& me, std::mt19937& common, std::mt19937& own, size_t count) {
  const size_t type = common() % std::size(kTypeBytes), width = kTypeBytes[type];
  const size_t skip = width * (own() % 4), length = count * width;
  std::vector<char> memory(skip + length);
  for (char& byte : memory) byte = static_cast<char>(own());
  me.collectives.all_reduce(memory.data() + skip, count, Type(type), Op(common() % 5));
  std::vector<char> mine(memory.begin() + skip, memory.end()), first = mine;
  me.collectives.broadcast(first.data(), count, Type(type), 0);
  require(mine == first, "the same bits on every rank");
}

// Sends two messages to the next rank, and receives those of the previous rank in reverse order.
void exchange(Rank& me, size_t count, int round) {
  const int after = (me.rank + 1) % me.size, before = (me.rank + me.size - 1) % me.size;
  Values out = input_of(me.rank, count, round), plain(count), added(count, 1);
  auto post = [&](RequestKind kind, int peer, int tag, Values& values) {
    return me.p2p.post(kind, peer, {tag, count, Type::i32}, bytes(values));
  };
  auto first = post(RequestKind::send, after, 1, out);
  auto second = post(RequestKind::send, after, 2, out);
  me.p2p.wait(*post(RequestKind::receive, before, 2, plain), 60);
  auto adding = post(RequestKind::add, before, 1, added);
  if (round % 16 == 0) usleep(3000);  // The background thread takes over meanwhile.
  for (auto& request : {adding, first, second}) me.p2p.wait(*request, 60);
  require(plain == input_of(before, count, round), "a message");
  require(added == input_of(before, count, round + 1), "a message that was added");
}

// Runs an all-to-all in which each pair of ranks has a count of its own, and often 0.
void uneven_all_to_all(Rank& me, std::mt19937& common, int round) {
  std::vector<Values> sent(me.size), received(me.size), expected(me.size);
  for (int from = 0; from < me.size; ++from) {
    for (int to = 0; to < me.size; ++to) {
      const size_t count = common() % 3 ? common() % 6000 : 0;
      if (from == me.rank) sent[to] = input_of(from, count, round + to);
      if (to == me.rank) expected[from] = input_of(from, count, round + to);
      if (to == me.rank) received[from] = Values(count);
    }
  }
  std::vector<Span> out, in;
  for (Values& each : received) out.push_back({bytes(each), each.size()});
  for (Values& each : sent) in.push_back({bytes(each), each.size()});
  me.collectives.all_to_all(out.data(), in.data(), Type::i32, Collective::all_to_all, 0);
  require(received == expected, "all_to_all");
}

// Has every other rank send to the root, which receives from any rank into a longer tensor.
void receive_from_any(Rank& me, size_t count, int round, int root) {
  const int64_t tag = 3 + round;
  Values values = input_of(me.rank, count, round);
  if (me.rank != root)
    return me.p2p.wait(*me.p2p.post(RequestKind::send, root, {tag, count, Type::i32}, bytes(values)), 60);
  for (int left = me.size - 1; left--;) {
    values = Values(count + 1);
    const ReceiveOptions options{Op::sum, true, std::make_shared<AnySource>()};
    std::vector<std::shared_ptr<Request>> requests;
    for (int r = 0; r < me.size; ++r)
      if (r != root)
        requests.push_back(me.p2p.post(RequestKind::receive, r, {tag, count + 1, Type::i32}, bytes(values), options));
    while (!options.any_source->taken) sched_yield(), me.p2p.poll();
    me.p2p.poll();  // The background thread may be just marking the one that it has matched.
    Request& taken = **std::find_if(requests.begin(), requests.end(), [](auto& r) { return r->matched.load(); });
    me.p2p.wait(taken, 60);
    values.pop_back();
    require(values == input_of(taken.peer, count, round), "a message from any rank");
  }
}

// Runs one random operation on a random count, after random delays, and checks its result.
void run_round(Rank& me, std::mt19937& common, std::mt19937& own, int round, Buffer& buffer) {
  const size_t counts[] = {0, 1, size_t(me.size - 1), 127, 513, common() % 6000};
  const size_t count = counts[common() % std::size(counts)];
  const int root = common() % me.size;
  if (own() % 32 == 0) usleep(own() % 1500);
  if (own() % 4 == 0) me.collectives.wait_for_peers(own() % 2 * 1e-3);
  me.waiter.in_background = own() % 4 == 0;

  Values mine = input_of(me.rank, count, round);
  std::vector<Values> parts(me.size, mine);
  std::vector<char*> starts;
  for (Values& part : parts) starts.push_back(bytes(part));
  switch (common() % 11) {
    case 0:
      me.collectives.all_reduce(bytes(mine), count, Type::i32, Op::sum);
      return require(mine == sum_of(me.size, count, round), "all_reduce");
    case 1: {  // Sometimes one rank passes an ordinary tensor, so that all must use the channels.
      auto* shared = reinterpret_cast<int32_t*>(buffer.part(me.rank));
      int32_t* data = own() % 8 ? shared : parts[0].data();
      std::copy(mine.begin(), mine.end(), data);
      me.collectives.all_reduce(reinterpret_cast<char*>(data), count, Type::i32, Op::sum);
      return require(Values(data, data + count) == sum_of(me.size, count, round), "in place");
    }
    case 2:
      me.collectives.broadcast(bytes(mine), count, Type::i32, root);
      return require(mine == input_of(root, count, round), "broadcast");
    case 3:
      me.collectives.all_gather(starts.data(), bytes(mine), count, Type::i32);
      return require(parts[root] == input_of(root, count, round), "all_gather");
    case 4:
      me.collectives.reduce_scatter(bytes(mine), starts.data(), count, Type::i32, Op::sum);
      return require(mine == sum_of(me.size, count, round), "reduce_scatter");
    case 5: return reduce_random_bits(me, common, own, count);
    case 6: return me.size > 1 ? exchange(me, count, round) : void();
    case 7:
      me.collectives.reduce(bytes(mine), bytes(mine), count, Type::i32, Op::sum, root);
      return require(mine == (me.rank == root ? sum_of(me.size, count, round) : parts[0]), "reduce");
    case 8: return uneven_all_to_all(me, common, round);
    case 9: return receive_from_any(me, count, round, root);
    default: return me.collectives.barrier();
  }
}

// Aborts unless `body` throws an error of the given kind.
template <class Body>
void require_error(ErrorKind kind, Body body, const char* what) {
  try {
    body();
  } catch (const Error& error) {
    return require(error.kind == kind, what);
  }
  require(false, what);
}

// Runs one rank's rounds, and then checks the errors for a mismatch and for a rank that has left.
void run_rank(Rank& me, int rounds) {
  std::mt19937 common(me.size), own(100 + me.rank);
  auto buffer = me.collectives.allocate(6000, Type::i32, true);
  for (int round = 0; round < rounds; ++round) run_round(me, common, own, round, *buffer);
  me.collectives.barrier();
  if (me.size == 1) return;
  Values values(me.rank ? 5000 : 3);
  auto reduce = [&] { me.collectives.all_reduce(bytes(values), values.size(), Type::i32, Op::sum); };
  require_error(ErrorKind::mismatch, reduce, "a disagreement");
  me.collectives.barrier();
  if (me.rank == 0) return me.waiter.close();
  require_error(ErrorKind::rank, reduce, "a rank that left");
}

// Copies at every alignment, with the stores that bypass the caches.
void check_stream() {
  const Values source = input_of(1, 100, 0);
  const char* const from = reinterpret_cast<const char*>(source.data());
  for (size_t skip = 0; skip < 64; ++skip) {
    for (size_t length = 1; length < 300; ++length) {
      std::vector<char> to(skip + length);
      best_kernels().stream(to.data() + skip, from + skip % 7, length);
      require(!std::memcmp(to.data() + skip, from + skip % 7, length), "a copy past the caches");
    }
  }
}

// Runs a group of `size` ranks, each on a thread of its own.
void run(int size, size_t chunk, const Kernels& kernels, int rounds) {
  const int fd = memfd_create("gradwire", 0);
  std::vector<int> ids(size);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<std::unique_ptr<Rank>> ranks;
  for (int r : ids) ranks.push_back(std::make_unique<Rank>(fd, r, ids, chunk, kernels));
  std::vector<Collectives*> locals;
  for (auto& rank : ranks) locals.push_back(&rank->collectives);
  check_hosts(locals);
  std::vector<std::thread> threads;
  for (auto& rank : ranks) threads.emplace_back([&rank, rounds] { run_rank(*rank, rounds); });
  for (auto& thread : threads) thread.join();
  ranks.clear();
  for (auto& [offset, shared] : mappings) __real_munmap(shared.base, shared.bytes);
  mappings.clear();
  close(fd);
  std::printf("%d ranks, %s kernels: %d rounds right\n", size, kernels.name, rounds);
}

}  // namespace

int main() {
  check_tcp();
  check_stream();
  for (int size : {1, 2, 3, 5}) {
    run(size, 2048, kPortable, 1500);
    run(size, 8192, best_kernels(), 1500);
  }
}
