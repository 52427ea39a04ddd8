// Drives the core with threads for ranks, so that a sanitizer can see all of them at once.
//
// The thread sanitizer knows memory only by its address, so the linker wraps mmap to give every
// rank the same mapping. Record locks belong to a process, so it also wraps their test.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "../collectives.hpp"
#include "../mailbox.hpp"

using namespace gradwire;

namespace {

struct Shared {
  void* base;
  size_t bytes;
};
std::mutex mappings_mutex;
std::map<off_t, Shared> mappings;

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
int __wrap_fcntl(int, int, ...) { return 0; }  // which leaves a lock looking held
}

namespace {

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "wrong: %s\n", what);
  std::abort();
}

struct Rank {
  Rank(int fd, int rank, std::vector<int> names, size_t chunk, const Kernels& kernels)
      : rank(rank), size(static_cast<int>(names.size())), segment(dup(fd), rank, names, chunk),
        watch(segment, [] {}, 60), mailbox(segment, watch, kernels),
        collectives(segment, watch, kernels) {}
  const int rank, size;
  Segment segment;
  Watch watch;
  Mailbox mailbox;
  Collectives collectives;
};

// Of exactly the tensor's length, so that the address sanitizer sees any step past its end.
using Values = std::vector<int32_t>;
char* bytes(Values& values) { return reinterpret_cast<char*>(values.data()); }

Values values_of(int rank, size_t count, int round) {
  Values values(count);
  std::iota(values.begin(), values.end(), 1000 * rank + round);
  return values;
}

Values sum_of(int size, size_t count, int round) {
  Values total(count);
  for (int r = 0; r < size; ++r)
    for (size_t i = 0; i < count; ++i) total[i] += 1000 * r + round + static_cast<int>(i);
  return total;
}

// Every kernel, on any bits at all and at any alignment that its type allows.
void reduce_noise(Rank& me, std::mt19937& draw, std::mt19937& own, size_t count) {
  const size_t type = draw() % std::size(kTypeBytes), width = kTypeBytes[type];
  const size_t skip = width * (own() % 4), length = count * width;
  std::vector<char> memory(skip + length);
  for (char& byte : memory) byte = static_cast<char>(own());
  me.collectives.all_reduce(memory.data() + skip, count, Type(type), Op(draw() % 5));
  std::vector<char> mine(memory.begin() + skip, memory.end()), first = mine;
  me.collectives.broadcast(first.data(), count, Type(type), 0);
  require(mine == first, "the same bits on every rank");
}

void exchange(Rank& me, size_t count, int round) {
  const int after = (me.rank + 1) % me.size, before = (me.rank + me.size - 1) % me.size;
  Values out = values_of(me.rank, count, round), plain(count), added(count, 1);
  auto post = [&](Motion motion, int peer, int tag, Values& values) {
    return me.mailbox.post(motion, peer, {tag, count, Type::i32}, bytes(values));
  };
  auto first = post(Motion::send, after, 1, out), second = post(Motion::send, after, 2, out);
  me.mailbox.wait(*post(Motion::receive, before, 2, plain), 60);
  auto adding = post(Motion::add, before, 1, added);
  if (round % 16 == 0) usleep(3000);  // long enough for the helper thread to take over
  for (auto& request : {adding, first, second}) me.mailbox.wait(*request, 60);
  require(plain == values_of(before, count, round), "a message");
  require(added == values_of(before, count, round + 1), "a message that was added");
}

void one_round(Rank& me, std::mt19937& draw, std::mt19937& own, int round, Buffer& buffer) {
  const size_t counts[] = {0, 1, size_t(me.size - 1), 127, 513, draw() % 6000};
  const size_t count = counts[draw() % std::size(counts)];
  const int root = draw() % me.size;
  if (own() % 32 == 0) usleep(own() % 1500);
  if (own() % 4 == 0) me.collectives.wait_for_peers(own() % 2 * 1e-3);
  me.watch.beside_compute = own() % 4 == 0;

  Values mine = values_of(me.rank, count, round);
  std::vector<Values> parts(me.size, mine);
  std::vector<char*> starts;
  for (Values& part : parts) starts.push_back(bytes(part));
  switch (draw() % 8) {
    case 0:
      me.collectives.all_reduce(bytes(mine), count, Type::i32, Op::sum);
      return require(mine == sum_of(me.size, count, round), "all_reduce");
    case 1: {  // now and then one rank passes an ordinary tensor, and the rest have to stage
      auto* shared = reinterpret_cast<int32_t*>(buffer.part(me.rank));
      int32_t* data = own() % 8 ? shared : parts[0].data();
      std::copy(mine.begin(), mine.end(), data);
      me.collectives.all_reduce(reinterpret_cast<char*>(data), count, Type::i32, Op::sum);
      return require(Values(data, data + count) == sum_of(me.size, count, round), "in place");
    }
    case 2:
      me.collectives.broadcast(bytes(mine), count, Type::i32, root);
      return require(mine == values_of(root, count, round), "broadcast");
    case 3:
      me.collectives.all_gather(starts.data(), bytes(mine), count, Type::i32);
      return require(parts[root] == values_of(root, count, round), "all_gather");
    case 4:
      me.collectives.reduce_scatter(bytes(mine), starts.data(), count, Type::i32, Op::sum);
      return require(mine == sum_of(me.size, count, round), "reduce_scatter");
    case 5: return reduce_noise(me, draw, own, count);
    case 6: return me.size > 1 ? exchange(me, count, round) : void();
    default: return me.collectives.barrier();
  }
}

template <class Body>
void require_failure(Fault fault, Body body, const char* what) {
  try {
    body();
  } catch (const Failure& failure) {
    return require(failure.fault == fault, what);
  }
  require(false, what);
}

void live(Rank& me, int rounds) {
  std::mt19937 draw(me.size), own(100 + me.rank);
  auto buffer = me.collectives.allocate(6000, Type::i32, true);
  for (int round = 0; round < rounds; ++round) one_round(me, draw, own, round, *buffer);
  me.collectives.barrier();
  if (me.size == 1) return;
  Values values(me.rank ? 5000 : 3);
  auto reduce = [&] { me.collectives.all_reduce(bytes(values), values.size(), Type::i32, Op::sum); };
  require_failure(Fault::mismatch, reduce, "a disagreement");
  me.collectives.barrier();
  if (me.rank == 0) return me.watch.close();
  require_failure(Fault::rank, reduce, "a rank that left");
}

void run(int size, size_t chunk, const Kernels& kernels, int rounds) {
  const int fd = memfd_create("gradwire", 0);
  std::vector<int> names(size);
  std::iota(names.begin(), names.end(), 0);
  std::vector<std::unique_ptr<Rank>> ranks;
  for (int r : names) ranks.push_back(std::make_unique<Rank>(fd, r, names, chunk, kernels));
  std::vector<std::thread> threads;
  for (auto& rank : ranks) threads.emplace_back([&rank, rounds] { live(*rank, rounds); });
  for (auto& thread : threads) thread.join();
  ranks.clear();
  for (auto& [offset, shared] : mappings) __real_munmap(shared.base, shared.bytes);
  mappings.clear();
  close(fd);
  std::printf("%d ranks, %s kernels: %d rounds right\n", size, kernels.name, rounds);
}

}  // namespace

int main() {
  for (int size : {1, 2, 3, 5}) {
    run(size, 2048, kPortable, 1500);
    run(size, 8192, best_kernels(), 1500);
  }
}
