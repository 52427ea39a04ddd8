"""Starts a command once for each rank, with torchrun's variables, for `watch --ranks`.

It is a process of its own, because emulating hosts moves it into other namespaces.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from gradwire.launch.local import emulation
from gradwire.launch.local.supervisor import module_command
from gradwire.system import linux, network
from gradwire.system.messages import print_message
from gradwire.watch.job_process import FORWARDED_SIGNALS, exit_like

# How long the other ranks have to end after one has failed, as under torchrun.
_GRACE_SECONDS = 30


class Layout(msgspec.Struct):
    """Holds the ranks of each host. With several, the hosts are emulated, with these links."""

    hosts: tuple[int, ...]
    links: tuple[float, ...] = ()


def launcher_command(layout: Layout, command: list[str]) -> list[str]:
    return [
        *module_command("gradwire.watch.launcher"),
        msgspec.json.encode(layout).decode(),
        *command,
    ]


def _start_ranks(layout: Layout, command: list[str]) -> list[subprocess.Popen[bytes]]:
    folder, emulated = Path(os.environ["GRADWIRE_WATCH"]), len(layout.hosts) > 1
    if emulated:
        emulation.build_hosts(folder, layout.links or [None] * len(layout.hosts))
    with socket.create_server(("" if emulated else network.LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    common = {
        "WORLD_SIZE": sum(layout.hosts),
        "MASTER_ADDR": emulation.host_address(0) if emulated else network.LOOPBACK,
        "MASTER_PORT": port,
    }
    os.environ.setdefault("GLOO_SOCKET_IFNAME", network.addresses().get(network.LOOPBACK, "lo"))
    if sum(layout.hosts) > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    ranks: list[subprocess.Popen[bytes]] = []
    for host, count in enumerate(layout.hosts):
        if emulated:
            emulation.enter_host(folder, host)
            os.environ["GRADWIRE_WATCH_HOST"] = f"host{host}"
        for local_rank in range(count):
            own = {"RANK": len(ranks), "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": count}
            variables = {**common, **own, "GROUP_RANK": host, "GROUP_WORLD_SIZE": len(layout.hosts)}
            # In a session of its own, a rank gets Ctrl-C only once, from this process.
            process = subprocess.Popen(
                command,
                env=os.environ | {name: str(value) for name, value in variables.items()},
                start_new_session=True,
                preexec_fn=linux.die_with_parent,
            )
            ranks.append(process)
    return ranks


def _signal_all(ranks: list[subprocess.Popen[bytes]], number: int) -> None:
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.pid, number)


def _await_ranks(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Returns 0, or the status of the first rank to fail, once it has ended the others."""
    status, deadline = 0, float("inf")
    while running := [rank for rank in ranks if rank.returncode is None]:
        time.sleep(0.01 if status else 0.05)
        failed = next(filter(None, [rank.poll() for rank in running]), 0)
        if failed and not status:
            status, deadline = failed, time.monotonic() + _GRACE_SECONDS
            _signal_all(running, signal.SIGTERM)
        if time.monotonic() > deadline:
            _signal_all(running, signal.SIGKILL)
    return status


def main() -> None:
    layout, *command = sys.argv[1:]
    try:
        ranks = _start_ranks(msgspec.json.decode(layout, type=Layout), command)
    except OSError as error:
        print_message(
            f"cannot start the ranks ({error}); check the command. --emulate-hosts also needs the "
            "right to make user and network namespaces"
        )
        sys.exit(2)
    for number in FORWARDED_SIGNALS:
        signal.signal(number, lambda number, _: _signal_all(ranks, number))
    exit_like(_await_ranks(ranks))


if __name__ == "__main__":
    main()
