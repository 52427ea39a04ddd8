// Runs random messages and all-reduces on the TCP mesh, and feeds it junk. stress.cpp calls this.
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "../tcp_collectives.hpp"

using namespace gradwire;

namespace {

using Hosts = TcpCollectives::Hosts;
using Values = std::vector<int32_t>;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "wrong: %s\n", what);
  std::abort();
}

char* bytes(Values& values) { return reinterpret_cast<char*>(values.data()); }

std::unique_ptr<TcpMesh> mesh_on(int rank, const std::vector<int>& sockets) {
  const std::vector<std::string> names(sockets.size(), "a name");
  return std::make_unique<TcpMesh>(rank, sockets, names, names, best_kernels(), [] {});
}

// Returns the steps in which each rank in turn gives its sum so far to the next, twice round.
std::vector<Step> chain(int rank, int size, size_t count) {
  std::vector<Step> steps;
  for (int hop = 0; hop < 2 * (size - 1); ++hop) {
    const int from = hop % size, to = (hop + 1) % size;
    steps.push_back({{to, 0, rank == from ? count : 0}, {from, 0, rank == to ? count : 0}, hop < size - 1});
  }
  return steps;
}

// Runs one rank's rounds. `local` is null if the rank is alone on its host.
void run_rank(TcpMesh& mesh, const Hosts& hosts, int host, Collectives* local, int rounds) {
  const int rank = mesh.rank, size = mesh.size, host_count = static_cast<int>(hosts.size());
  // The first ranks of the hosts pass messages round a ring.
  const bool is_first = rank == hosts[host][0];
  const int next = hosts[(host + 1) % host_count][0], last = hosts[(host + host_count - 1) % host_count][0];
  TcpCollectives collectives(mesh, hosts, 1024);
  std::mt19937 common(size);
  for (int round = 0; round < rounds; ++round) {
    const size_t count = common() % (round % 8 ? 600 : 200000), segment = 100 + common() % 30000;
    const size_t rest = count ? (count - 1) % segment + 1 : 0;
    const Schedule schedule{count, segment, chain(host, host_count, segment),
                            chain(host, host_count, rest), 1 + common() % 3};
    const int odd = common() % size;
    const auto all_reduce = [&] {
      Values values(count, rank + round);
      require(!collectives.agree(local, rank == odd ? "one call" : "another", 60), "a disagreement");
      require(collectives.all_reduce(local, "sum", schedule, bytes(values), Type::i32, Op::sum, 60), "a call");
      require(values == Values(count, size * round + size * (size - 1) / 2), "a sum");
    };
    if (!is_first) {
      all_reduce();
      continue;
    }
    // These are under way during the all-reduce, and are received in the reverse order.
    Values sent(count, rank), first(count, 1), second(count);
    const Envelope one{1, count, Type::i32}, two{2, count, Type::i32};
    Requests open = {mesh.post(RequestKind::send, next, one, bytes(sent)),
                      mesh.post(RequestKind::send, next, two, bytes(sent))};
    auto later = mesh.post(RequestKind::receive, last, two, bytes(second));
    std::thread helper([&] { mesh.wait({later}, 60, "recv"); });
    all_reduce();
    helper.join();
    open.push_back(mesh.post(RequestKind::add, last, one, bytes(first)));
    mesh.wait(open, 60, "send");
    require(first == Values(count, last + 1) && second == Values(count, last), "a message");
  }
  if (rank == 0) return mesh.close();
  if (host == 0) return;
  try {
    mesh.wait({mesh.post(RequestKind::receive, 0, {3, 0, Type::u8}, nullptr)}, 60, "recv");
    require(false, "a rank that left");
  } catch (const Error& error) {
    require(error.kind == ErrorKind::rank, "the error for a rank that left");
  }
}

// Runs a first host whose ranks share `locals`, or has one rank, and `others` hosts of one rank.
void run(const std::vector<Collectives*>& locals, int others, int rounds) {
  const int shared = static_cast<int>(locals.size()), size = shared + others;
  const auto host_of = [&](int r) { return std::max(r - shared + 1, 0); };
  Hosts hosts(1 + others);
  std::vector<std::vector<int>> sockets(size, std::vector<int>(size, -1));
  for (int a = 0; a < size; ++a) {
    hosts[host_of(a)].push_back(a);
    for (int b = 0, pair[2]; b < a && host_of(a); ++b) {
      require(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair), "a socket");
      sockets[a][b] = pair[0], sockets[b][a] = pair[1];
    }
  }
  std::vector<std::unique_ptr<TcpMesh>> meshes;
  for (int r = 0; r < size; ++r) meshes.push_back(mesh_on(r, sockets[r]));
  std::vector<std::thread> threads;
  for (int r = 0; r < size; ++r)
    threads.emplace_back([&, r] {
      run_rank(*meshes[r], hosts, host_of(r), r < shared ? locals[r] : nullptr, rounds);
    });
  for (auto& thread : threads) thread.join();
  std::printf("%d ranks on %d hosts: %d rounds right\n", size, 1 + others, rounds);
}

// Sends streams of messages with a few bytes changed. Each must be received or refused.
void fuzz(int streams) {
  std::mt19937 random(1);
  int refused = 0;
  for (int stream = 0, pair[2]; stream < streams; ++stream) {
    struct {
      TcpHeader header;
      int32_t data[4];
    } messages[3];
    for (int64_t tag = 0; tag < 3; ++tag)
      messages[tag] = {{0x31575247, static_cast<uint32_t>(Type::i32), tag, 4}, {1, 2, 3, 4}};
    for (int changes = random() % 3; changes--;) {
      // A sanitizer ends the process over a huge allocation, where `new` would only fail.
      const size_t at = random() % sizeof messages, field = at % sizeof messages[0];
      if (field < 19 || field > 21) reinterpret_cast<char*>(messages)[at] = static_cast<char>(random());
    }
    require(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair), "a socket");
    const size_t length = sizeof messages - (stream % 4 ? 0 : random() % sizeof messages);
    require(write(pair[1], messages, length) == static_cast<ssize_t>(length), "a write");
    close(pair[1]);
    auto mesh = mesh_on(0, {-1, pair[0]});
    Values values(4);
    try {
      for (int64_t tag : {2, 0, 1})
        mesh->wait({mesh->post(RequestKind::add, 1, {tag, 4, Type::i32}, bytes(values))}, 60, "recv");
    } catch (const Error& error) {
      require(error.kind != ErrorKind::timeout, "the end of a stream");
      ++refused;
    }
  }
  require(0 < refused && refused < streams, "some streams are refused, and some are not");
  std::printf("%d damaged streams: %d refused, and no fault\n", streams, refused);
}

}  // namespace

void check_tcp() {
  for (int others : {1, 2, 4}) run({nullptr}, others, 300);
  fuzz(5000);
}

void check_hosts(const std::vector<Collectives*>& locals) { run(locals, 2, 100); }
