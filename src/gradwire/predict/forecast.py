"""From a question and what was measured to a result of predicted rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from gradwire.comm.algorithms.traffic import GPUS_PER_HOST, ports_in_use
from gradwire.errors import UsageError
from gradwire.predict.fitting import Compute, Fit
from gradwire.predict.simulator import Cluster, Model, Work, simulate
from gradwire.results.schema import Interval, Measurement, Prediction, Result
from gradwire.results.settings import Settings
from gradwire.training.strategies.spec import StrategySpec, Traffic
from gradwire.units import counted, format_rate, format_seconds

EFFICIENT = 0.9
_LATENCY = 50e-6
# Bytes a second. Few CPUs push more than this through sockets.
_FASTEST_SOCKETS = 25e9 / 8


def _threshold(holds: Callable[[float], bool], low: float, high: float) -> float | None:
    """The least value for which it holds, as it then does for all greater. None if none does."""
    if not holds(high):
        return None
    while high > low * 1.001:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


@dataclass(frozen=True, kw_only=True)
class Question:
    model: Model
    # What identifies the rows: the model's name, its type, and so on.
    settings: Settings
    strategies: list[StrategySpec]
    hosts: list[int]
    ranks_per_host: int
    device: str
    fit: Fit
    # None where the user gave none. The fit's then counts, if it has one.
    link: float | None
    ports: int
    latency: float | None
    compute: float | None
    accumulate: int

    @property
    def measured(self) -> Compute | None:
        found = self.fit.computes.get((self.settings.model, self.device, self.model.bytes), [])
        return min(found, key=lambda e: abs(e.ranks_per_host - self.ranks_per_host), default=None)

    @property
    def work(self) -> Work | None:
        found = self.measured.work if self.measured else None
        if self.compute is not None:
            found = Work(self.compute)
        return found and found._replace(accumulate=self.accumulate)

    def backend(self, strategy: StrategySpec) -> str:
        return (
            "nccl" if self.device == "cuda" else "gradwire" if strategy.kind == "ours" else "gloo"
        )

    def share(self, backend: str) -> float:
        """Of the ports in use, how much the backend gets."""
        known = self.fit.link_for(backend)
        if not (known and known.line_rate):
            return 1
        # A tree can beat the ring that this is reckoned by, but no link beats its rate.
        share = known.rate / known.line_rate
        return share if known.beat_line_rate else min(share, 1)

    def about(self, traffic: Traffic, hosts: int) -> "Question":
        """Returns the question with only the measured rates that hold for one row."""
        fit = self.fit.for_cluster(hosts, self.ranks_per_host, traffic == "allreduce")
        return replace(self, fit=fit)

    def rates(self, backend: str) -> tuple[float, float]:
        """A link's nominal rate, and how much of it the backend gets from these ranks."""
        known, share = self.fit.link_for(backend), self.share(backend)
        if self.link or not known:
            return self.link or math.inf, share * ports_in_use(self.ports, self.ranks_per_host)
        nominal = known.rate / share / ports_in_use(known.ports, known.ranks_per_host)
        return nominal, share * ports_in_use(known.ports, self.ranks_per_host)

    def cluster(self, backend: str, hosts: int) -> Cluster:
        known, latency = self.fit.link_for(backend), self.latency
        if latency is None:
            latency = known.latency if known and known.latency else _LATENCY
        inside = self.fit.insides.get(backend, math.inf)
        rate = math.prod(self.rates(backend))
        return Cluster(hosts, self.ranks_per_host, backend, rate, inside, latency)

    def extrapolated(self, backend: str, hosts: int) -> list[str]:
        known = self.fit.link_for(backend)
        nominal = self.rates(backend)[0]
        beyond = {
            "hosts": hosts > (known.hosts if known else 1),
            "ranks_per_host": self.ranks_per_host != known.ranks_per_host
            if known and hosts > 1
            else self.ranks_per_host > self.fit.most_ranks_per_host,
            "link": hosts > 1
            and not (
                known
                and (
                    not self.link
                    or math.isclose(nominal, known.nominal or known.rate, rel_tol=0.05)
                )
            ),
        }
        return [name for name, is_beyond in beyond.items() if is_beyond]


def _prediction(asked: Question, strategy: StrategySpec, cluster: Cluster) -> Prediction:
    model, work = asked.model, asked.work
    common: dict[str, Any] = {
        "state_bytes": model.state_bytes(strategy, cluster.ranks),
        "extrapolated": asked.extrapolated(cluster.backend, cluster.hosts),
    }
    if work is None:

        def is_efficient(compute: float) -> bool:
            tried = Work(compute, accumulate=asked.accumulate)
            return tried.alone >= EFFICIENT * simulate(strategy, model, tried, cluster).seconds

        return Prediction(needed_compute_seconds=_threshold(is_efficient, 1e-9, 1e15), **common)
    share = asked.rates(cluster.backend)[1]
    one = simulate(strategy, model, work, cluster._replace(hosts=1)).seconds

    def pays(link: float) -> bool:
        step = simulate(strategy, model, work, cluster._replace(rate=link * share))
        return step.seconds <= cluster.hosts * one

    return Prediction(
        alone_seconds=work.alone,
        exposed_seconds=simulate(strategy, model, work, cluster).exposed,
        break_even_bytes_per_second=_threshold(pays, 1, 1e18) if cluster.hosts > 1 else None,
        **common,
    )


def _row(asked: Question, strategy: StrategySpec, hosts: int) -> Measurement:
    asked = asked.about(strategy.traffic, hosts)
    backend, work = asked.backend(strategy), asked.work
    cluster = asked.cluster(backend, hosts)
    step = simulate(strategy, asked.model, work or Work(accumulate=asked.accumulate), cluster)
    seconds = step.seconds if work else step.transfer
    if seconds > 1e12:
        raise UsageError("a step would take thousands of years; check --link and the model's size")
    settings = msgspec.structs.replace(
        asked.settings,
        strategy=strategy.name,
        device=asked.device,
        wire_dtype=asked.settings.wire_dtype if "wire_dtype" in strategy.options else None,
        link_bytes_per_second=asked.rates(backend)[0] if hosts > 1 else None,
    )
    known = seconds >= 1e-15
    return Measurement(
        benchmark="train" if work else "exchange",
        backend=backend,
        ranks=cluster.ranks,
        hosts=hosts,
        bytes=asked.model.bytes,
        settings=settings.to_dict(),
        status="ok" if known else "skipped",
        reason=None if known else "nothing crosses a link",
        seconds=Interval(seconds) if known else None,
        exchange_seconds=step.transfer,
        predicted=True,
        prediction=_prediction(asked, strategy, cluster),
    )


def _about_link(asked: Question, backend: str) -> str:
    (nominal, share), known = asked.rates(backend), asked.fit.link_for(backend)
    name = backend if known else "A host"
    said = f"{name} is taken to get {format_rate(nominal * share)} from the link"
    if share < asked.share(backend):
        ports = asked.ports if asked.link or not known else known.ports
        many = f"1/{GPUS_PER_HOST} of the ports" if ports > GPUS_PER_HOST else "one port"
        said += f", with {many} for each rank"
    if known and (known.nominal or not asked.link):
        who = "it" if backend in asked.fit.links else "another backend"
        of = f" of {format_rate(known.nominal)}" if known.nominal else ""
        said += f" ({who} got {format_rate(known.rate)}{of})"
    return f"{said}, at a latency of {format_seconds(asked.cluster(backend, 2).latency)}."


def _about_tree(asked: Question, backend: str) -> Iterator[str]:
    """Says how a rate is used that may have come from an algorithm other than a ring."""
    known = asked.fit.link_for(backend)
    if not (known and known.tree_rate):
        return
    measured = f"The busbw of {format_rate(known.rate)} on {counted(known.hosts, 'host')}"
    if known.beat_line_rate:
        yield (
            f"{measured} is above the line rate, as a tree sends fewer bytes than busbw assumes. "
            "It is used only for ddp and allreduce on those same hosts and ranks. Other rows use "
            f"the rate on the wire, {format_rate(known.on_the_wire().rate)}."
        )
    elif not (known.nominal or asked.link) and known.hosts == 2 < max(asked.hosts):
        yield (
            f"{measured} is taken to be a ring's. If a tree ran, the wire carried only "
            f"{format_rate(known.tree_rate)}, and more hosts will be slower than shown. Give the "
            "result its --link, or measure on four hosts or more."
        )


def _about_compute(asked: Question) -> Iterator[str]:
    if asked.compute is not None:
        yield "--compute-ms leaves out the optimizer's own time, which ps, zero and fsdp divide."
    elif found := asked.measured:
        batch = f" at a batch of {found.batch}" if found.batch else ""
        ranks = counted(found.ranks_per_host, "rank")
        yield f"The compute is as measured{batch}, with {ranks} on a host."
    elif asked.fit.computes:
        yield "The measured compute is of another model, type or device, so it is not used."


def _assumptions(asked: Question) -> Iterator[str]:
    yield from asked.fit.notes
    backends = [*dict.fromkeys(map(asked.backend, asked.strategies))]
    if max(asked.hosts) > 1:
        for backend in backends:
            yield _about_link(asked.about("allreduce", max(asked.hosts)), backend)
            yield from _about_tree(asked, backend)
        if asked.device == "cpu" and (asked.link or 0) > _FASTEST_SOCKETS:
            yield "CPUs' sockets seldom fill a link this fast. For GPUs, give --device cuda."
    unknown = [backend for backend in backends if backend not in asked.fit.insides]
    if unknown and asked.ranks_per_host > 1:
        yield (
            f"Communication inside a host is taken as free for {' and '.join(unknown)}; give "
            "--from an all-reduce on one host."
        )
    yield from _about_compute(asked)


def forecast(asked: Question, facts: dict[str, Any]) -> Result:
    """`facts` are the result's `workload`."""
    if max(asked.hosts) > 1 and not (asked.link or asked.fit.links):
        if asked.fit.notes:
            raise UsageError(f"there is no link to predict for; give --link. {asked.fit.notes[-1]}")
        raise UsageError(
            "one host's figures say nothing about a network; give --link, or --from a result "
            "that sent 1 MiB or more between hosts"
        )
    rows = [_row(asked, strategy, hosts) for hosts in asked.hosts for strategy in asked.strategies]
    notes = [*facts.get("notes", []), *dict.fromkeys(_assumptions(asked))]
    return Result(complete=True, workload=facts | {"notes": notes}, measurements=rows)
