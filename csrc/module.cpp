// Exposes the core to Python as gradwire._core, which src/gradwire/_core.pyi documents.
//
// Tensors arrive as addresses, so nothing here links against torch, and nothing here can check
// them. Its users in comm/ check every tensor first.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "point_to_point.hpp"
#include "tcp_collectives.hpp"

namespace nb = nanobind;
using namespace gradwire;

namespace {

// Runs Python's signal handlers, and throws what they raise, such as KeyboardInterrupt.
void raise_if_interrupted() {
  nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Converts an address from Python, or a list of them, to pointers.
char* ptr(uintptr_t address) { return reinterpret_cast<char*>(address); }

std::vector<char*> ptr(const std::vector<uintptr_t>& addresses) {
  std::vector<char*> pointers;
  for (uintptr_t address : addresses) pointers.push_back(ptr(address));
  return pointers;
}

// Converts pairs of an address and a count.
using SpanPairs = std::vector<std::pair<uintptr_t, size_t>>;
std::vector<Span> to_spans(const SpanPairs& pairs) {
  std::vector<Span> spans;
  for (auto [address, count] : pairs) spans.push_back({ptr(address), count});
  return spans;
}

// Holds one rank's side of a group: its shared memory, its collectives and its messages.
class Group {
 public:
  Group(int fd, int rank, std::vector<int> ranks, double timeout, size_t chunk_bytes, bool portable)
      : kernels(portable ? kPortable : best_kernels()),
        segment(fd, rank, std::move(ranks), chunk_bytes),
        waiter(segment, raise_if_interrupted, timeout),
        p2p(std::make_unique<PointToPoint>(segment, waiter, kernels)),
        collectives_(segment, waiter, kernels) {}

  ~Group() {
    // A forked child leaks the object, whose destructor would join a thread that fork did not copy.
    if (segment.in_forked_child()) static_cast<void>(p2p.release());
    else close();
  }

  void close() {
    if (segment.in_forked_child()) return;
    waiter.close();
    p2p->stop();
  }

  // Runs one collective with the GIL released. It refuses a second one at the same time, because
  // the two would have no order that the ranks could agree on.
  template <class Body>
  auto run(Body body) {
    nb::gil_scoped_release release;
    if (busy_.exchange(true, std::memory_order_acquire))
      throw Error(ErrorKind::usage, "two collectives at once on one group; give each thread its own");
    struct Done {
      std::atomic<bool>& busy;
      ~Done() { busy.store(false, std::memory_order_release); }
    } done{busy_};
    waiter.require_open();
    return body(collectives_);
  }

  const Kernels& kernels;
  Segment segment;
  Waiter waiter;
  std::unique_ptr<PointToPoint> p2p;

 private:
  Collectives collectives_;
  std::atomic<bool> busy_{false};
};

// Holds one rank's connections to other hosts, and the collectives on them.
class Mesh {
 public:
  using Names = std::vector<std::string>;

  Mesh(int rank, const std::vector<int>& sockets, Names names, Names host_names,
       TcpCollectives::Hosts hosts, size_t small_bytes)
      : tcp(std::make_unique<TcpMesh>(rank, sockets, std::move(names), std::move(host_names),
                                      best_kernels(), raise_if_interrupted)),
        collectives(*tcp, std::move(hosts), small_bytes) {}

  ~Mesh() {
    // A forked child leaks the object, whose destructor would join a thread that fork did not copy.
    if (getpid() != pid_) static_cast<void>(tcp.release());
  }

  void close() {
    if (getpid() == pid_) tcp->close();
  }

  std::unique_ptr<TcpMesh> tcp;
  // It is called only inside `Group::run` of this rank's host, which lets in one thread at a time.
  TcpCollectives collectives;

 private:
  const pid_t pid_ = getpid();
};

// Returns a function that starts a send or a receive, on the transport that `member` points to.
template <class Owner, class Transport>
auto poster(std::unique_ptr<Transport> Owner::*member) {
  return [member](Owner& owner, int kind, uintptr_t data, size_t count, int type, int peer,
                  int64_t tag, const ReceiveOptions& options) {
    return (owner.*member)->post(RequestKind(kind), peer, {tag, count, Type(type)}, ptr(data), options);
  };
}

using MessageTuple = std::tuple<int, size_t, size_t>;
using StepTuples = std::vector<std::tuple<MessageTuple, MessageTuple, bool>>;

std::vector<Step> to_steps(const StepTuples& tuples) {
  auto message = [](auto... fields) { return Step::Message{fields...}; };
  std::vector<Step> steps;
  for (const auto& [send, receive, adds] : tuples)
    steps.push_back({std::apply(message, send), std::apply(message, receive), adds});
  return steps;
}

// Raises an `Error` in Python, as the class of gradwire.errors that its kind selects.
void translate_error(const std::exception_ptr& thrown, void*) {
  static constexpr const char* classes[] = {"UsageError", "MismatchError", "WaitTimeoutError",
                                            "RankError", "UnavailableError"};
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    auto errors = nb::module_::import_("gradwire.errors");
    PyErr_SetString(errors.attr(classes[static_cast<int>(error.kind)]).ptr(), error.what());
  }
}

template <size_t N>
std::vector<std::string> to_strings(const char* const (&names)[N]) {
  return {names, names + N};
}

// Allocates a shared buffer, and returns this rank's part as a NumPy array that keeps it alive.
nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> allocate(Group& g, size_t count, int type, bool fits) {
  using Owner = std::shared_ptr<Buffer>;
  Owner buffer = g.run([&](auto& c) { return c.allocate(count, Type(type), fits); });
  nb::capsule owner(new Owner(buffer), [](void* p) noexcept { delete static_cast<Owner*>(p); });
  return {buffer->part(g.segment.rank), {buffer->part_bytes}, owner};
}

}  // namespace

NB_MODULE(_core, m) {
  using Addresses = const std::vector<uintptr_t>&;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  // A group that is still open at exit is harmless, and nanobind would print a page of warnings.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  m.attr("TYPES") = to_strings(kTypeNames);
  m.attr("OPS") = to_strings(kOpNames);
  m.attr("REQUEST_KINDS") = to_strings(kRequestKindNames);
  m.attr("COLLECTIVES") = to_strings(kCollectiveNames);
  m.attr("REWRITE_KERNELS") = kRewriteKernels;
  m.def("rewrite", [](int kernel, uintptr_t data, size_t bytes) {
    best_kernels().rewrite(kernel, ptr(data), bytes);
  });
  m.def("scan", [](uintptr_t data, size_t bytes) { return best_kernels().scan(ptr(data), bytes); });
  m.def("quantize",
        [](int bits, uintptr_t values, uintptr_t encoded, size_t blocks, bool portable) {
          (portable ? kPortable : best_kernels())
              .quantize(bits, reinterpret_cast<float*>(values), reinterpret_cast<uint32_t*>(encoded), blocks);
        },
        Unlocked());
  m.def("dequantize",
        [](int bits, uintptr_t encoded, uintptr_t values, size_t blocks, bool add, bool portable) {
          (portable ? kPortable : best_kernels())
              .dequantize(bits, reinterpret_cast<uint32_t*>(encoded), reinterpret_cast<float*>(values), blocks, add);
        },
        Unlocked());

  nb::class_<Request>(m, "Request")
      .def_prop_ro("matched", [](Request& r) { return r.matched.load(); })
      .def_prop_ro("done", [](Request& r) { return r.done.load(); });

  nb::class_<ReceiveOptions>(m, "ReceiveOptions")
      .def("__init__", [](ReceiveOptions* self, bool may_be_shorter, bool any_source) {
        new (self) ReceiveOptions{Op::sum, may_be_shorter,
                                  any_source ? std::make_shared<AnySource>() : nullptr};
      });

  nb::class_<Group>(m, "Group")
      .def(nb::init<int, int, std::vector<int>, double, size_t, bool>())
      .def_prop_ro("instructions", [](Group& g) { return g.kernels.name; })
      .def("close", &Group::close, Unlocked())
      .def("abort",
           [](Group& g, bool timed_out, const std::string& reason) {
             g.waiter.abort({timed_out ? ErrorKind::timeout : ErrorKind::rank, reason});
           })
      .def("set_timeout", [](Group& g, double seconds) { g.waiter.timeout = seconds; })
      .def("set_in_background", [](Group& g, bool on) { g.waiter.in_background = on; })
      .def("wait_for_peers",
           [](Group& g, double seconds) {
             return g.run([&](auto& c) { return c.wait_for_peers(seconds); });
           })
      .def("allocate", allocate)
      .def("barrier", [](Group& g) { g.run([](auto& c) { c.barrier(); }); })
      .def("all_reduce",
           [](Group& g, uintptr_t data, size_t count, int type, int op) {
             g.run([&](auto& c) { c.all_reduce(ptr(data), count, Type(type), Op(op)); });
           })
      .def("broadcast",
           [](Group& g, uintptr_t data, size_t count, int type, int root) {
             g.run([&](auto& c) { c.broadcast(ptr(data), count, Type(type), root); });
           })
      .def("reduce",
           [](Group& g, uintptr_t out, uintptr_t in, size_t count, int type, int op, int root) {
             g.run([&](auto& c) { c.reduce(ptr(out), ptr(in), count, Type(type), Op(op), root); });
           })
      .def("all_to_all",
           [](Group& g, const SpanPairs& out, const SpanPairs& in, int type, int kind, int root) {
             g.run([&](auto& c) {
               c.all_to_all(to_spans(out).data(), to_spans(in).data(), Type(type), Collective(kind), root);
             });
           })
      .def("reduce_scatter",
           [](Group& g, uintptr_t out, Addresses in, size_t count, int type, int op) {
             g.run([&](auto& c) {
               c.reduce_scatter(ptr(out), ptr(in).data(), count, Type(type), Op(op));
             });
           })
      .def("all_gather",
           [](Group& g, Addresses out, uintptr_t in, size_t count, int type) {
             g.run([&](auto& c) { c.all_gather(ptr(out).data(), ptr(in), count, Type(type)); });
           })
      .def("post", poster(&Group::p2p), Unlocked())
      .def("poll", [](Group& g) { g.p2p->poll(); }, Unlocked())
      .def("wait", [](Group& g, Request& r, double timeout) { g.p2p->wait(r, timeout); },
           Unlocked());

  nb::class_<Schedule>(m, "Schedule")
      .def("__init__", [](Schedule* self, size_t count, size_t segment, const StepTuples& steps,
                          const StepTuples& last_steps, size_t segments_per_step) {
        new (self) Schedule{count, segment, to_steps(steps), to_steps(last_steps), segments_per_step};
      });

  nb::class_<Mesh>(m, "Mesh")
      .def(nb::init<int, const std::vector<int>&, Mesh::Names, Mesh::Names, TcpCollectives::Hosts,
                    size_t>())
      .def("close", &Mesh::close, Unlocked())
      .def("abort",
           [](Mesh& mesh, bool timed_out, const std::string& reason) {
             mesh.tcp->abort({timed_out ? ErrorKind::timeout : ErrorKind::rank, reason});
           },
           Unlocked())
      .def("set_in_background", [](Mesh& mesh, bool on) { mesh.tcp->in_background = on; })
      .def("agree",
           [](Mesh& mesh, Group& host, const std::string& call, double timeout) {
             return host.run([&](auto& c) { return mesh.collectives.agree(&c, call, timeout); });
           })
      .def("all_reduce",
           [](Mesh& mesh, Group& host, const std::string& call, const Schedule& schedule,
              uintptr_t data, int type, int op, double timeout) {
             return host.run([&](auto& c) {
               return mesh.collectives.all_reduce(&c, call, schedule, ptr(data), Type(type), Op(op),
                                                  timeout);
             });
           })
      .def("post", poster(&Mesh::tcp), Unlocked())
      .def("poll", [](Mesh& mesh) { mesh.tcp->poll(); }, Unlocked())
      .def("wait", [](Mesh& mesh, std::shared_ptr<Request> request, double timeout) {
        const Requests one{request};
        nb::gil_scoped_release release;
        mesh.tcp->wait(one, timeout, request->kind == RequestKind::send ? "send" : "recv");
      });
}
