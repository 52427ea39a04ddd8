"""Times fetching a vector and adding it, with a short, efficient program for each library.

It does not use Gradwire. `gradwire transfer` must not make a library look slower than this does.

    python benchmarks/standalone.py tcp|gloo|grpc|ray|tf-grpc [BYTES]
    mpiexec -n 2 python benchmarks/standalone.py mpi [BYTES]

It prints the median in seconds. The TensorFlow servers listen on every interface, as mpiexec
does, so run those in a private network.
"""

import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

LIBRARY = sys.argv[1]
COUNT = int(sys.argv[2]) // 4 if len(sys.argv) > 2 else 32_000_000
CALLS = 16 if COUNT > 10**6 else 600
CHUNK = 2**18


def vector() -> torch.Tensor:
    return torch.ones(COUNT, dtype=torch.int32)


def report(fetch_and_add: Callable[[], object], total: Callable[[], int]) -> None:
    """Times the calls, checks the sum, and prints the median of all but the first quarter."""
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        fetch_and_add()
        times.append(time.perf_counter() - start)
    assert total() == 1 + CALLS
    print(statistics.median(times[CALLS // 4 :]), flush=True)


def pin(rank: int) -> None:
    """Restricts this process to the rank's half of the cores."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank * len(cores) // 2 :][: max(1, len(cores) // 2)])


def fork() -> int:
    """Forks, and returns the rank: 0 in the child, which serves, and 1 in the fetching parent."""
    rank = int(os.fork() > 0)
    pin(rank)
    return rank


def over_messages(rank: int, send: Callable[..., object], receive: Callable[..., object]) -> None:
    """Runs either side of the benchmark over a blocking `send` and `receive`."""
    own, other, request = vector(), vector(), torch.zeros(1, dtype=torch.int32)

    def fetch_and_add() -> None:
        send(request)
        receive(other)
        own.add_(other)

    if rank:
        return report(fetch_and_add, lambda: int(own[-1]))
    for _ in range(CALLS):
        receive(request)
        send(own)


def tcp() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    rank = fork()
    link = socket.create_connection(listener.getsockname()) if rank else listener.accept()[0]
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    over_messages(
        rank,
        lambda tensor: link.sendall(tensor.numpy()),
        lambda tensor: link.recv_into(tensor.numpy(), tensor.nbytes, socket.MSG_WAITALL),
    )


def gloo() -> None:
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    path = tempfile.mktemp()
    rank = fork()
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    over_messages(rank, lambda t: dist.send(t, 1 - rank), lambda t: dist.recv(t, 1 - rank))
    dist.destroy_process_group()


def mpi() -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    pin(world.rank)
    peer = 1 - world.rank
    over_messages(
        world.rank, lambda t: world.Send(t.numpy(), peer), lambda t: world.Recv(t.numpy(), peer)
    )


def grpc() -> None:
    ours, theirs = socket.socketpair()
    rank = fork()
    import grpc

    own = vector().numpy()
    if not rank:

        def chunks(*_: object) -> object:
            return (own[at : at + CHUNK].tobytes() for at in range(0, COUNT, CHUNK))

        server = grpc.server(ThreadPoolExecutor(2))
        methods = {"get": grpc.unary_stream_rpc_method_handler(chunks)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("v", methods)])
        theirs.send(str(server.add_insecure_port("127.0.0.1:0")).encode())
        server.start()
        ours.close()
        theirs.recv(1)
        return
    channel = grpc.insecure_channel(f"127.0.0.1:{ours.recv(9).decode()}")
    get = channel.unary_stream("/v/get")

    def fetch_and_add() -> None:
        for index, chunk in enumerate(get(b"", wait_for_ready=True)):
            own[index * CHUNK :][:CHUNK] += np.frombuffer(chunk, np.int32)

    report(fetch_and_add, lambda: int(own[-1]))


def ray() -> None:
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray

    class Holder:
        """Holds a vector in a Ray actor, and either serves it or fetches another's."""

        def __init__(self) -> None:
            self.own = np.ones(COUNT, np.int32)

        def get(self) -> np.ndarray:
            return self.own

        def time(self, other: "ray.actor.ActorHandle") -> float:
            times = []
            for _ in range(CALLS):
                start = time.perf_counter()
                self.own += ray.get(other.get.remote())
                times.append(time.perf_counter() - start)
            assert self.own[-1] == 1 + CALLS
            return statistics.median(times[CALLS // 4 :])

    # Ray would ask the cloud's metadata address where it runs.
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    ray.init(include_dashboard=False)
    server, fetcher = (ray.remote(Holder).remote() for _ in range(2))
    print(ray.get(fetcher.time.remote(server)))


def tf_grpc() -> None:
    ours, theirs = socket.socketpair()
    rank = fork()
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    cluster = {"task": ["127.0.0.1:12222", "127.0.0.1:12223"]}
    server = tf.distribute.Server(cluster, "task", rank)
    if not rank:
        ours.close()
        theirs.recv(1)
        return
    with tf.device("/job:task/task:0"):
        other = tf.Variable(tf.ones([COUNT], tf.int32))
    with tf.device("/job:task/task:1"):
        own = tf.Variable(tf.ones([COUNT], tf.int32))
        add, last = own.assign_add(other, read_value=False), own[-1]
    session = tf.Session(server.target)
    session.run(tf.global_variables_initializer())
    report(lambda: session.run(add), lambda: int(session.run(last)))


if __name__ == "__main__":
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // 2))
    {"tcp": tcp, "gloo": gloo, "mpi": mpi, "grpc": grpc, "ray": ray, "tf-grpc": tf_grpc}[LIBRARY]()
