// gradwire._core. Tensors arrive as addresses, so nothing here links against torch;
// comm/backends/engine.py is the only caller, and vouches for them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "collectives.hpp"
#include "mailbox.hpp"

namespace nb = nanobind;
using namespace gradwire;

namespace {

void raise_if_interrupted() {
  nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

char* at(uintptr_t address) { return reinterpret_cast<char*>(address); }

std::vector<char*> at(const std::vector<uintptr_t>& addresses) {
  std::vector<char*> pointers;
  for (uintptr_t address : addresses) pointers.push_back(at(address));
  return pointers;
}

class Group {
 public:
  Group(int fd, int rank, std::vector<int> names, double timeout, size_t chunk_bytes, bool portable)
      : kernels(portable ? kPortable : best_kernels()),
        segment(fd, rank, std::move(names), chunk_bytes),
        watch(segment, raise_if_interrupted, timeout),
        mailbox(std::make_unique<Mailbox>(segment, watch, kernels)),
        collectives_(segment, watch, kernels) {}

  ~Group() {
    // The helper thread was not copied by fork, so there is nothing that could be joined.
    if (segment.forked()) static_cast<void>(mailbox.release());
    else close();
  }

  void close() {
    if (segment.forked()) return;
    watch.close();
    mailbox->stop();
  }

  // Runs one collective. Two at once would have no order that the ranks could agree on.
  template <class Body>
  auto run(Body body) {
    nb::gil_scoped_release release;
    if (busy_.exchange(true, std::memory_order_acquire))
      throw Failure(Fault::usage, "two collectives at once on one group; give each thread its own");
    struct Done {
      std::atomic<bool>& busy;
      ~Done() { busy.store(false, std::memory_order_release); }
    } done{busy_};
    watch.require_open();
    return body(collectives_);
  }

  const Kernels& kernels;
  Segment segment;
  Watch watch;
  std::unique_ptr<Mailbox> mailbox;

 private:
  Collectives collectives_;
  std::atomic<bool> busy_{false};
};

void translate(const std::exception_ptr& thrown, void*) {
  static constexpr const char* classes[] = {"UsageError", "MismatchError", "WaitTimeoutError",
                                            "RankError", "UnavailableError"};
  try {
    std::rethrow_exception(thrown);
  } catch (const Failure& failure) {
    auto errors = nb::module_::import_("gradwire.errors");
    PyErr_SetString(errors.attr(classes[static_cast<int>(failure.fault)]).ptr(), failure.what());
  }
}

template <size_t N>
std::vector<std::string> listed(const char* const (&names)[N]) {
  return {names, names + N};
}

nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> allocate(Group& g, size_t count, int type, bool fits) {
  using Owner = std::shared_ptr<Buffer>;
  Owner buffer = g.run([&](Collectives& c) { return c.allocate(count, Type(type), fits); });
  nb::capsule owner(new Owner(buffer), [](void* p) noexcept { delete static_cast<Owner*>(p); });
  return {buffer->part(g.segment.rank), {buffer->part_bytes}, owner};
}

}  // namespace

NB_MODULE(_core, m) {
  using Addresses = const std::vector<uintptr_t>&;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  // A group that is still open at exit is no leak worth a page of warnings.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  m.attr("TYPES") = listed(kTypeNames);
  m.attr("OPS") = listed(kOpNames);
  m.attr("MOTIONS") = listed(kMotionNames);
  m.attr("REWRITE_KERNELS") = kRewriteKernels;
  m.def("rewrite", [](int kernel, uintptr_t data, size_t bytes) {
    best_kernels().rewrite(kernel, at(data), bytes);
  });
  m.def("scan", [](uintptr_t data, size_t bytes) { return best_kernels().scan(at(data), bytes); });

  nb::class_<Request>(m, "Request").def_prop_ro("done", [](Request& r) { return r.done.load(); });

  nb::class_<Group>(m, "Group")
      .def(nb::init<int, int, std::vector<int>, double, size_t, bool>())
      .def_prop_ro("instructions", [](Group& g) { return g.kernels.name; })
      .def("close", &Group::close, Unlocked())
      .def("abort",
           [](Group& g, bool late, const std::string& reason) {
             g.watch.abort({late ? Fault::timeout : Fault::rank, reason});
           })
      .def("set_timeout", [](Group& g, double seconds) { g.watch.timeout = seconds; })
      .def("set_beside_compute", [](Group& g, bool beside) { g.watch.beside_compute = beside; })
      .def("wait_for_peers",
           [](Group& g, double patience) {
             return g.run([&](Collectives& c) { return c.wait_for_peers(patience); });
           })
      .def("allocate", allocate)
      .def("barrier", [](Group& g) { g.run([](Collectives& c) { c.barrier(); }); })
      .def("all_reduce",
           [](Group& g, uintptr_t data, size_t count, int type, int op) {
             g.run([&](Collectives& c) { c.all_reduce(at(data), count, Type(type), Op(op)); });
           })
      .def("broadcast",
           [](Group& g, uintptr_t data, size_t count, int type, int root) {
             g.run([&](Collectives& c) { c.broadcast(at(data), count, Type(type), root); });
           })
      .def("reduce_scatter",
           [](Group& g, uintptr_t out, Addresses in, size_t count, int type, int op) {
             g.run([&](Collectives& c) {
               c.reduce_scatter(at(out), at(in).data(), count, Type(type), Op(op));
             });
           })
      .def("all_gather",
           [](Group& g, Addresses out, uintptr_t in, size_t count, int type) {
             g.run([&](Collectives& c) { c.all_gather(at(out).data(), at(in), count, Type(type)); });
           })
      .def("post",
           [](Group& g, int motion, uintptr_t data, size_t count, int type, int peer, int64_t tag) {
             return g.mailbox->post(Motion(motion), peer, {tag, count, Type(type)}, at(data));
           },
           Unlocked())
      .def("wait", [](Group& g, Request& r, double timeout) { g.mailbox->wait(r, timeout); },
           Unlocked());
}
