"""From a question and what was measured to a result of predicted rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gradwire.analysis.prediction.fitting import Fit
from gradwire.analysis.prediction.playing import OURS, Cluster, Model, Work, play
from gradwire.errors import UsageError
from gradwire.results.schema import Interval, Measurement, Prediction, Result
from gradwire.units import format_rate, format_seconds

EFFICIENT = 0.9
_LATENCY = 50e-6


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
    settings: dict[str, Any]
    strategies: list[str]
    hosts: list[int]
    ranks_per_host: int
    device: str
    fit: Fit
    # None where the user gave none. The fit's then counts, if it has one.
    link: float | None
    latency: float | None
    compute: float | None
    accumulate: int

    @property
    def work(self) -> Work | None:
        found = self.fit.work_for(self.settings["model"], self.ranks_per_host)
        if self.compute is not None:
            found = Work(self.compute)
        return found and found._replace(accumulate=self.accumulate)

    def backend(self, strategy: str) -> str:
        return "nccl" if self.device == "cuda" else "gradwire" if strategy in OURS else "gloo"

    def rates(self, backend: str) -> tuple[float, float]:
        """A link's nominal rate, and the share of it that the backend gets."""
        known = self.fit.link_for(backend)
        if known is None:
            return self.link or math.inf, 1
        # A tree can beat the ring that the share is reckoned by, but no link beats its rate.
        share = min(known.rate / known.nominal, 1) if known.nominal else 1
        return self.link or known.rate / share, share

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
            "ranks_per_host": self.ranks_per_host > self.fit.most_ranks_per_host,
            "link": hosts > 1
            and not (known and math.isclose(nominal, known.nominal or known.rate, rel_tol=0.05)),
        }
        return [name for name, is_beyond in beyond.items() if is_beyond]


def _prediction(asked: Question, strategy: str, cluster: Cluster) -> Prediction:
    model, work = asked.model, asked.work
    common: dict[str, Any] = {
        "state_bytes": model.state_bytes(strategy, cluster.ranks),
        "extrapolated": asked.extrapolated(cluster.backend, cluster.hosts),
    }
    if work is None:

        def is_efficient(compute: float) -> bool:
            tried = Work(compute, accumulate=asked.accumulate)
            return tried.alone >= EFFICIENT * play(strategy, model, tried, cluster).seconds

        return Prediction(needed_compute_seconds=_threshold(is_efficient, 1e-9, 1e15), **common)
    share = asked.rates(cluster.backend)[1]
    one = play(strategy, model, work, cluster._replace(hosts=1)).seconds

    def pays(link: float) -> bool:
        step = play(strategy, model, work, cluster._replace(rate=link * share))
        return step.seconds <= cluster.hosts * one

    return Prediction(
        alone_seconds=work.alone,
        exposed_seconds=play(strategy, model, work, cluster).exposed,
        break_even_bytes_per_second=_threshold(pays, 1, 1e18) if cluster.hosts > 1 else None,
        **common,
    )


def _row(asked: Question, strategy: str, hosts: int) -> Measurement:
    backend, work = asked.backend(strategy), asked.work
    cluster = asked.cluster(backend, hosts)
    step = play(strategy, asked.model, work or Work(accumulate=asked.accumulate), cluster)
    seconds = step.seconds if work else step.transfer
    if seconds > 1e12:
        raise UsageError("a step would take thousands of years; check --link and the model's size")
    settings = asked.settings | {"strategy": strategy, "device": asked.device}
    if strategy not in OURS:
        settings.pop("wire_dtype", None)
    if hosts > 1:
        settings["link_bytes_per_second"] = asked.rates(backend)[0]
    known = seconds >= 1e-15
    return Measurement(
        benchmark="train" if work else "exchange",
        backend=backend,
        ranks=cluster.ranks,
        hosts=hosts,
        bytes=asked.model.bytes,
        settings=settings,
        status="ok" if known else "skipped",
        reason=None if known else "nothing crosses a link",
        seconds=Interval(seconds) if known else None,
        exchange_seconds=step.transfer,
        predicted=True,
        prediction=_prediction(asked, strategy, cluster),
    )


def _assumptions(asked: Question) -> Iterator[str]:
    backends = [*dict.fromkeys(map(asked.backend, asked.strategies))]
    for backend in backends if max(asked.hosts) > 1 else ():
        (nominal, share), known = asked.rates(backend), asked.fit.link_for(backend)
        latency = format_seconds(asked.cluster(backend, 2).latency)
        if known and (known.nominal or not asked.link):
            origin = "as measured" if backend in asked.fit.links else "as another backend did"
            rate = f"{backend} gets {format_rate(nominal * share)} from the link, {origin}"
            rate += f" ({share:.0%} of {format_rate(nominal)})" * bool(known.nominal)
        else:
            rate = f"The link is taken to deliver its full {format_rate(nominal)}"
        yield f"{rate}, with a latency of {latency}."
    unknown = [backend for backend in backends if backend not in asked.fit.insides]
    if unknown and asked.ranks_per_host > 1:
        yield (
            f"Communication inside a host is taken as free for {' and '.join(unknown)}; give "
            "--from an all-reduce on one host."
        )
    if asked.compute is not None:
        yield "--compute-ms leaves out the optimizer's own time, which ps, zero and fsdp divide."


def forecast(asked: Question, facts: dict[str, Any]) -> Result:
    """`facts` are the result's `workload`."""
    if max(asked.hosts) > 1 and not (asked.link or asked.fit.links):
        raise UsageError(
            "one host's figures say nothing about a network; give --link, or --from a result "
            "that sent 1 MiB or more between hosts"
        )
    rows = [_row(asked, strategy, hosts) for hosts in asked.hosts for strategy in asked.strategies]
    notes = [*facts.get("notes", []), *dict.fromkeys(_assumptions(asked))]
    return Result(complete=True, workload=facts | {"notes": notes}, measurements=rows)
