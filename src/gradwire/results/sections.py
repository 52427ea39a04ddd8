"""A result's rows, divided into those that belong in one table."""

from typing import NamedTuple

from msgspec.structs import replace

from gradwire.results.schema import Measurement, Result

# By benchmark: its kind of section, and the settings without which a row cannot stand in one.
_KINDS = {
    "allreduce": ("allreduce", ()),
    "transfer": ("transfer", ()),
    "matmul": ("matmul", ("batch_size", "num_features", "num_hidden")),
    "train": ("train", ("strategy",)),
    "latency": ("links", ("from", "to")),
    "bandwidth": ("links", ("from", "to")),
}


class Section(NamedTuple):
    # One of those above, or `prediction`, `imported`, `tuning` or `other`.
    kind: str
    # With these rows alone.
    result: Result

    @property
    def timed(self) -> list[Measurement]:
        return [row for row in self.result.measurements if row.status == "ok" and row.seconds]


def _key(row: Measurement) -> tuple[object, ...]:
    settings = row.settings
    if row.predicted:
        return ("prediction",) if row.prediction and "strategy" in settings else ("other",)
    if row.statistic == "mean_rank" and row.bytes:
        return ("imported", row.backend, row.benchmark, row.ranks, row.hosts, settings.get("run"))
    kind, needed = _KINDS.get(row.benchmark, ("other", ()))
    if kind == "other" or not row.bytes or not all(settings.get(name) for name in needed):
        return ("other",)
    if kind == "train" and "stage" in settings:
        return ("tuning",)
    place = (row.ranks, row.hosts) if kind == "allreduce" else ()
    return (kind, settings.get("model"), settings.get("dtype"), *place)


def sections(result: Result) -> list[Section]:
    groups: dict[tuple[object, ...], list[Measurement]] = {}
    for row in result.measurements:
        groups.setdefault(_key(row), []).append(row)
    return [
        Section(str(key[0]), replace(result, measurements=rows)) for key, rows in groups.items()
    ]
