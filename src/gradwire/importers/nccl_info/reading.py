"""Gathers the ranks, hosts, versions, transports and warnings from NCCL's lines in any log."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from gradwire.errors import UsageError
from gradwire.importers.lines import COLOUR_CODE
from gradwire.results.nccl_log import NcclHost, NcclLog, NcclWarning

_MOST_HOSTS, _MOST_WARNINGS, _LONGEST_TEXT = 100_000, 200, 300
# The host, process and GPU of a line that does not show them.
_UNKNOWN_PROCESS = "", "", "-1"
# Other ranks' output can break into a line, so a message also ends where the next one begins.
_MARKER = re.compile(r"NCCL[ \xa0]+(INFO|WARN)[ \xa0]+")
_SENDER = re.compile(
    r"(?:\[(\d{4}-\d\d-\d\d[ T][\d:.]{8,18})\]\s+)?"
    r"(?<![\w.-])([\w.-]{1,253}+)>?:(\d{1,9}+):\d{1,9}+\s+\[(-?\d{1,4})\]"
    r"(?:\s.{1,400}:\d{1,9}(?:\s+\(\w{1,100}\))?)?\s*$"
)
_FACT = re.compile(
    r"(?:Channel|Ring|CollNet) [^\n]{0,80}? via (?P<via>[^\n]{1,80})"
    r"|(?:\w{1,40} )?comm 0x\w{1,16} rank (?P<rank>\d{1,7}) n[Rr]anks (?P<ranks>\d{1,7})"
    r"|Using network (?P<network>[\w -]{1,40})"
    r"|NET/(?:IB|Socket) ?: Using (?P<devices>\[0\][^;\n]*)"
    r"|cudaDriverVersion (?P<driver>\d{4,6})"
    r"|[NR]CCL version ?:? (?P<version>\d[\w.+-]{1,40})"
    r"|(?P<no_rdma>NET/IB ?: No device found|NCCL_IB_DISABLE set by environment to 1"
    r"|Failed to open libibverbs\S*)"
)
# The numbers are those of devices and ranks, and `read` and `direct` say who copies. But
# `P2P/direct pointer` is the name of the transport between the GPUs of one process.
_TRANSPORT_DETAILS = re.compile(
    r"/(?:\d+(?:\(\d+\)|\[\w+\])?|read|direct(?! pointer)|Shared)(?=/|\s|$)| comm .*"
)
_BARE_VERSION = re.compile(r"[NR]CCL version ?:? (\d[\w.+-]{1,40})")
# These are how torch reports an error of NCCL's that ends the job.
_FATAL = re.compile(
    r"nccl(?:System|Remote|Internal|UnhandledCuda)Error|ncclInvalid(?:Usage|Argument)"
    r"|DistBackendError|Watchdog caught collective operation timeout"
)


def has_nccl_lines(text: str) -> bool:
    return bool(_MARKER.search(text))


class NcclLogReader:
    """Takes the text of any number of logs, and keeps only what differs from line to line."""

    def __init__(self) -> None:
        self._hosts: dict[str, NcclHost] = {}
        # For each process: the size of its largest communicator, and its rank in that.
        self._places: dict[tuple[str, str, str], tuple[int, int]] = {}
        self._warnings: dict[str, tuple[str, tuple[str, str, str], NcclWarning]] = {}
        # How often each process ID has come with each host's name.
        self._names: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._version = ""
        self.failure = ""

    @property
    def has_lines(self) -> bool:
        return bool(self._hosts)

    def add_file(self, chunks: Iterable[str]) -> None:
        """Takes one file's text, in pieces that may end anywhere."""
        rest = ""
        for chunk in chunks:
            text = rest + chunk
            cut = max(text.rfind("\n"), text.rfind("\r"), len(text) - 2**16)
            self._add_lines(text[: max(cut, 0)])
            rest = text[max(cut, 0) :]
        self._add_lines(rest)

    def _add_lines(self, text: str) -> None:
        text = COLOUR_CODE.sub("", text).replace("\r", "\n").replace("\xa0", " ")
        if not self._version and (version := _BARE_VERSION.search(text)):
            self._version = version[1]
        if not self.failure and (fatal := _FATAL.search(text)):
            self.failure = fatal[0]
        pieces, lines = _MARKER.split(text), []
        for index in range(1, len(pieces), 2):
            message = " ".join(pieces[index + 1][:2000].partition("\n")[0].split())
            fact, is_warning = _FACT.match(message), pieces[index] == "WARN"
            if fact or is_warning:
                sender = _SENDER.search(pieces[index - 1][-600:].rpartition("\n")[2])
                lines.append((sender, fact, message * is_warning))
        for sender, _, _ in lines:
            if sender:
                self._names[sender[3]][sender[2]] += 1
        for sender, fact, warning in lines:
            process = (
                (self._host_name(sender), sender[3], sender[4]) if sender else _UNKNOWN_PROCESS
            )
            if fact and sender:
                self._add_fact(process, fact)
            if warning:
                self._add_warning(process, (sender and sender[1]) or "", warning)

    def _host_name(self, sender: re.Match[str]) -> str:
        """Returns a line's host, without any unfinished line of the job's that it was joined to."""
        name, counts = sender[2], self._names[sender[3]]
        if name in self._hosts:
            return name
        return max((name[start:] for start in range(len(name))), key=counts.__getitem__)

    def _host(self, name: str) -> NcclHost:
        if name not in self._hosts:
            if len(self._hosts) >= _MOST_HOSTS:
                raise UsageError(f"the log names over {_MOST_HOSTS:,} hosts; give that of one job")
            self._hosts[name] = NcclHost(name=name)
        return self._hosts[name]

    def _add_fact(self, process: tuple[str, str, str], fact: re.Match[str]) -> None:
        host = self._host(process[0])
        if fact["via"]:
            transport = _TRANSPORT_DETAILS.sub("", fact["via"]).strip(" |`*")
            if transport not in host.transports and len(host.transports) < 16:
                host.transports.append(transport)
        elif fact["rank"]:
            place = int(fact["ranks"]), int(fact["rank"])
            if place[0] > self._places.get(process, (0, 0))[0]:
                self._places[process] = place
        elif fact["network"]:
            host.network = fact["network"].strip()
        elif fact["devices"]:
            # Ranks of one host list the same devices. RDMA's come first, and count over sockets'.
            host.devices = host.devices or re.findall(r"\[\d+\]([\w.-]+)", fact["devices"])[:64]
        elif fact["driver"]:
            host.driver_version = (
                f"{int(fact['driver']) // 1000}.{int(fact['driver']) % 1000 // 10}"
            )
        elif fact["version"]:
            host.nccl_version = fact["version"]
        else:
            host.no_rdma_reason = host.no_rdma_reason or fact["no_rdma"]

    def _add_warning(self, process: tuple[str, str, str], time: str, text: str) -> None:
        if process != _UNKNOWN_PROCESS:
            self._host(process[0])
        # Addresses and sizes differ within a kind of warning, but the code of the error does not.
        codes = re.findall(r"(?:error|status|failure)[ =:]+(\d{1,4})\b", text[:_LONGEST_TEXT])
        kind = re.sub(r"0x\w+|\d+", "", text[:_LONGEST_TEXT]) + " ".join(codes[:1])
        warning = NcclWarning(host=process[0], gpu=int(process[2]), text=text[:_LONGEST_TEXT])
        if known := self._warnings.get(kind):
            warning.count = known[2].count = known[2].count + 1
        if (known and time and time < known[0]) or (
            not known and len(self._warnings) < _MOST_WARNINGS
        ):
            self._warnings[kind] = time, process, warning

    def as_log(self) -> NcclLog | None:
        """Returns what was found, or None if no line was NCCL's."""
        if not self._hosts:
            return None
        size = max((size for size, _ in self._places.values()), default=0)
        # A restart makes new processes with the same ranks.
        ranks: defaultdict[str, set[int]] = defaultdict(set)
        for (name, _, _), (count, rank) in self._places.items():
            ranks[name] |= {rank} if count == size else set()
        if not any(host.nccl_version for host in self._hosts.values()):
            # Older versions say this once, on rank 0, in a line that names no host.
            first = next((name for name in ranks if 0 in ranks[name]), next(iter(self._hosts)))
            self._hosts[first].nccl_version = self._version
        for host in self._hosts.values():
            host.gpus, host.transports = len(ranks[host.name]), sorted(host.transports)
        warnings = [*self._warnings.values()]
        if all(time for time, _, _ in warnings):
            warnings.sort(key=lambda each: each[0])
        by_process = {
            process[:2]: place
            for process, place in sorted(self._places.items(), key=lambda each: each[1])
        }
        for _, process, warning in warnings:
            place = self._places.get(process) or by_process.get(process[:2])
            warning.rank = place[1] if place else None
        hosts = sorted(self._hosts.values(), key=lambda host: min(ranks[host.name], default=size))
        return NcclLog(ranks=size, hosts=hosts, warnings=[each for _, _, each in warnings])
