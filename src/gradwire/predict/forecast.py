"""Predicts a row for each strategy and number of hosts, and lists the assumptions made."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from gradwire.comm.algorithms.traffic import DEFAULT_LATENCY, GPUS_PER_HOST, ports_in_use
from gradwire.comm.wire import QUANTIZED_BITS, wire_bytes
from gradwire.errors import UsageError
from gradwire.predict.fitting import Compute, Fit
from gradwire.predict.simulator import Cluster, Model, Work, simulate
from gradwire.results.schema import Interval, Measurement, Prediction, Result
from gradwire.results.settings import Settings
from gradwire.training.strategies.registry import STRATEGIES, has_lossy_peers
from gradwire.training.strategies.spec import StrategySpec, Traffic
from gradwire.units import counted, format_rate, format_seconds, format_size

# The scaling efficiency for which the needed compute is given.
EFFICIENT = 0.9
_MOST_ACCUMULATED = 4096
# Bytes a second. Few CPUs push more than this through sockets.
_FASTEST_SOCKETS = 25e9 / 8


def _threshold(holds: Callable[[float], bool], low: float, high: float) -> float | None:
    """Returns by bisection the least value from which `holds` is true, or None if it never is."""
    if not holds(high):
        return None
    while high > low * 1.001:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Holds what to predict for: the model, the hosts and the link, and what was measured."""

    model: Model
    # What identifies the rows: the model's name, its type, and so on.
    settings: Settings
    strategies: list[StrategySpec]
    hosts: Sequence[int]
    ranks_per_host: int
    fit: Fit
    # None where the user gave none. The fit's then counts, if it has one.
    link: float | None
    ports: int
    latency: float | None
    compute: float | None
    # The bytes of memory on each rank's device.
    memory: int | None = None

    @property
    def measured(self) -> Compute | None:
        """Returns the compute that was measured for this model on the most similar host, if any."""
        key = self.settings.model, self.settings.device, self.model.bytes
        found = self.fit.computes.get(key, [])
        return min(found, key=lambda e: abs(e.ranks_per_host - self.ranks_per_host), default=None)

    @property
    def work(self) -> Work | None:
        """Returns a rank's own work in a step, from `--compute-ms` or else as measured."""
        found = self.measured.work if self.measured else None
        if self.compute is not None:
            found = Work(self.compute)
        return found and found._replace(accumulate=self.settings.accumulate)

    def backend(self, strategy: StrategySpec) -> str:
        on_cpus = "gradwire" if strategy.kind == "ours" else "gloo"
        return "nccl" if self.settings.device == "cuda" else on_cpus

    def share(self, backend: str) -> float:
        """Returns the share of the line rate of the ports in use that the backend achieved."""
        fitted = self.fit.link_for(backend)
        if not (fitted and fitted.line_rate):
            return 1
        # The rate assumes a ring, so only a tree algorithm can make it exceed the line rate.
        share = fitted.rate / fitted.line_rate
        return share if fitted.beat_line_rate else min(share, 1)

    def for_row(self, traffic: Traffic, hosts: int) -> "Scenario":
        """Returns the scenario with only the measured rates that hold for one row."""
        fit = self.fit.for_cluster(hosts, self.ranks_per_host, traffic == "allreduce")
        return replace(self, fit=fit)

    def rates(self, backend: str) -> tuple[float, float]:
        """Returns the link's nominal rate, and the share of it that the backend gets here."""
        fitted, share = self.fit.link_for(backend), self.share(backend)
        if self.link or not fitted:
            return self.link or math.inf, share * ports_in_use(self.ports, self.ranks_per_host)
        nominal = fitted.rate / share / ports_in_use(fitted.ports, fitted.ranks_per_host)
        return nominal, share * ports_in_use(fitted.ports, self.ranks_per_host)

    def cluster(self, backend: str, hosts: int) -> Cluster:
        """Returns the cluster to simulate for this backend and number of hosts."""
        fitted, latency = self.fit.link_for(backend), self.latency
        if latency is None:
            latency = fitted.latency if fitted and fitted.latency else DEFAULT_LATENCY
        inside = self.fit.host_rates.get(backend, math.inf)
        rate = math.prod(self.rates(backend))
        return Cluster(hosts, self.ranks_per_host, backend, rate, inside, latency)

    def extrapolated(self, backend: str, hosts: int) -> list[str]:
        """Returns which of the hosts, ranks per host and link differ from all that was measured."""
        fitted = self.fit.link_for(backend)
        if not fitted or hosts == 1:
            other_ranks = self.ranks_per_host > self.fit.most_ranks_per_host
            beyond = {"hosts": hosts > 1, "ranks_per_host": other_ranks, "link": hosts > 1}
        else:
            nominal, measured = self.rates(backend)[0], fitted.nominal or fitted.rate
            beyond = {
                "hosts": hosts > fitted.hosts,
                "ranks_per_host": self.ranks_per_host != fitted.ranks_per_host,
                "link": bool(self.link) and not math.isclose(nominal, measured, rel_tol=0.05),
            }
        return [name for name, is_beyond in beyond.items() if is_beyond]


def _prediction(scenario: Scenario, strategy: StrategySpec, cluster: Cluster) -> Prediction:
    """Returns the figures that go beside a step's time, such as the break-even link."""
    model, work = scenario.model, scenario.work
    state = model.state_bytes(strategy, cluster)
    common: dict[str, Any] = {
        "state_bytes": state,
        "fits": None if scenario.memory is None else state <= scenario.memory,
        "extrapolated": scenario.extrapolated(cluster.backend, cluster.hosts),
    }
    if work is None:

        def is_efficient(compute: float) -> bool:
            tried = Work(compute, accumulate=scenario.settings.accumulate)
            return tried.alone >= EFFICIENT * simulate(strategy, model, tried, cluster).seconds

        return Prediction(needed_compute_seconds=_threshold(is_efficient, 1e-9, 1e15), **common)
    share = scenario.rates(cluster.backend)[1]
    one = simulate(strategy, model, work, cluster._replace(hosts=1)).seconds

    def beats_one_host(link: float) -> bool:
        step = simulate(strategy, model, work, cluster._replace(rate=link * share))
        return step.seconds <= cluster.hosts * one

    def is_efficient_with(accumulate: int) -> bool:
        tried = work._replace(accumulate=accumulate)
        return tried.alone >= EFFICIENT * simulate(strategy, model, tried, cluster).seconds

    needed = bisect_left(range(1, _MOST_ACCUMULATED + 1), True, key=is_efficient_with) + 1
    return Prediction(
        needed_accumulate=needed if needed <= _MOST_ACCUMULATED else None,
        alone_seconds=work.alone,
        exposed_seconds=simulate(strategy, model, work, cluster).exposed,
        break_even_bytes_per_second=_threshold(beats_one_host, 1, 1e18)
        if cluster.hosts > 1
        else None,
        **common,
    )


def _row(scenario: Scenario, strategy: StrategySpec, hosts: int) -> Measurement:
    """Returns a predicted step as a row, or only its communication if the compute is unknown."""
    scenario = scenario.for_row(strategy.traffic, hosts)
    backend, work = scenario.backend(strategy), scenario.work
    cluster = scenario.cluster(backend, hosts)
    step = simulate(
        strategy, scenario.model, work or Work(accumulate=scenario.settings.accumulate), cluster
    )
    seconds = step.seconds if work else step.transfer
    if seconds > 1e12:
        raise UsageError("a step would take thousands of years; check --link and the model's size")
    settings = msgspec.structs.replace(
        scenario.settings,
        strategy=strategy.name,
        wire_dtype=scenario.model.wire_of(strategy),
        sync_every=scenario.model.sync_every * strategy.has_outer_optimizer,
        link_bytes_per_second=scenario.rates(backend)[0] if hosts > 1 else None,
    )
    known = seconds >= 1e-15
    return Measurement(
        benchmark="train" if work else "exchange",
        backend=backend,
        ranks=cluster.ranks,
        hosts=hosts,
        bytes=scenario.model.bytes,
        settings=settings.to_dict(),
        status="ok" if known else "skipped",
        reason=None if known else "nothing crosses a link",
        seconds=Interval(seconds) if known else None,
        exchange_seconds=step.transfer,
        predicted=True,
        prediction=_prediction(scenario, strategy, cluster),
    )


def _describe_link(scenario: Scenario, backend: str) -> str:
    """Returns a sentence on the rate and the latency that the backend is assumed to get."""
    (nominal, share), fitted = scenario.rates(backend), scenario.fit.link_for(backend)
    name = backend if fitted else "A host"
    text = f"{name} is taken to get {format_rate(nominal * share)} from the link"
    if share < scenario.share(backend):
        ports = scenario.ports if scenario.link or not fitted else fitted.ports
        many = f"1/{GPUS_PER_HOST} of the ports" if ports > GPUS_PER_HOST else "one port"
        text += f", with {many} for each rank"
    if fitted and (fitted.nominal or not scenario.link):
        who = "it" if backend in scenario.fit.links else "another backend"
        of = f" of {format_rate(fitted.nominal)}" if fitted.nominal else ""
        text += f" ({who} got {format_rate(fitted.rate)}{of})"
    return f"{text}, at a latency of {format_seconds(scenario.cluster(backend, 2).latency)}."


def _describe_tree(scenario: Scenario, backend: str) -> Iterator[str]:
    """Says how a rate is used that may have come from an algorithm other than a ring."""
    fitted = scenario.fit.link_for(backend)
    if not (fitted and fitted.tree_rate):
        return
    measured = f"The busbw of {format_rate(fitted.rate)} on {counted(fitted.hosts, 'host')}"
    if fitted.beat_line_rate:
        yield (
            f"{measured} is above the line rate, as a tree sends fewer bytes than busbw assumes. "
            "It is used only for ddp and allreduce on those same hosts and ranks. Other rows use "
            f"the rate on the wire, {format_rate(fitted.on_the_wire().rate)}."
        )
    elif not (fitted.nominal or scenario.link) and fitted.hosts == 2 < max(scenario.hosts):
        yield (
            f"{measured} is taken to be a ring's. If a tree ran, the wire carried only "
            f"{format_rate(fitted.tree_rate)}, and more hosts will be slower than shown. Give the "
            "result its --link, or measure on four hosts or more."
        )


def _describe_compute(scenario: Scenario) -> Iterator[str]:
    if scenario.compute is not None:
        yield "That compute leaves out the optimizer's own time, which sharding divides."
    elif found := scenario.measured:
        batch = f" at a batch of {found.batch}" if found.batch else ""
        ranks = counted(found.ranks_per_host, "rank")
        yield f"The compute is as measured{batch}, with {ranks} on a host."
    elif scenario.fit.computes:
        yield "The measured compute is of another model, type or device, so it is not used."


def _assumptions(scenario: Scenario) -> Iterator[str]:
    """Yields a sentence for each assumption that the reader should know of."""
    yield from scenario.fit.notes
    backends = [*dict.fromkeys(map(scenario.backend, scenario.strategies))]
    if max(scenario.hosts) > 1:
        for backend in backends:
            yield _describe_link(scenario.for_row("allreduce", max(scenario.hosts)), backend)
            yield from _describe_tree(scenario, backend)
        if scenario.settings.device == "cpu" and (scenario.link or 0) > _FASTEST_SOCKETS:
            yield "CPUs' sockets seldom fill a link this fast. For GPUs, give --device cuda."
    unknown = [backend for backend in backends if backend not in scenario.fit.host_rates]
    if unknown and scenario.ranks_per_host > 1:
        yield (
            f"Communication inside a host is taken as free for {' and '.join(unknown)}; give "
            "--from an all-reduce on one host."
        )
    yield from _describe_compute(scenario)
    if scenario.model.wire_dtype in QUANTIZED_BITS or any(e.lossy for e in scenario.strategies):
        yield (
            "Wire types, diloco and powersgd are lossy, and may need more steps for the same loss. "
            "The time to compress, and that of diloco's outer optimizer, are left out."
        )
    if scenario.memory:
        yield (
            f"A plan fits if its state is within {format_size(scenario.memory)}. Activations need "
            "more, so take them off --memory."
        )


def _variants(scenario: Scenario) -> Iterator[tuple[Scenario, StrategySpec]]:
    """Yields each strategy to show. DDP has a row without a hook, and one for each hook."""
    model, names = scenario.model, [each.name for each in scenario.strategies]
    has_peers = has_lossy_peers(names, [model.wire_dtype])
    for strategy in scenario.strategies:
        if strategy.name != "ddp":
            yield scenario, strategy
            continue
        for wire in dict.fromkeys([None, "float16" if has_peers else None, model.wire_dtype]):
            if not wire or wire_bytes(wire, model.width) < model.width:
                yield replace(scenario, model=replace(model, wire_dtype=wire)), strategy
    if has_peers and "powersgd" not in names:
        yield scenario, STRATEGIES["powersgd"]


def forecast(scenario: Scenario, model_notes: Sequence[str]) -> Result:
    """Returns the predictions as a result, whose notes begin with `model_notes`."""
    if max(scenario.hosts) > 1 and not (scenario.link or scenario.fit.links):
        if scenario.fit.notes:
            raise UsageError(
                f"there is no link to predict for; give --link. {scenario.fit.notes[-1]}"
            )
        raise UsageError(
            "one host's figures say nothing about a network; give --link, or --from a result "
            "that sent 1 MiB or more between hosts"
        )
    rows = [_row(*each, hosts) for hosts in scenario.hosts for each in _variants(scenario)]
    notes = [*model_notes, *dict.fromkeys(_assumptions(scenario))]
    workload = {"parameters": sum(scenario.model.counts), "notes": notes}
    return Result(complete=True, workload=workload, measurements=rows)
