"""Chooses the colour, marker and dashes of each series of a chart."""

from collections import Counter
from typing import Any

from gradwire.render.charts import Series
from gradwire.results.schema import LIMIT

# Okabe and Ito's palette, which colour-blind readers can tell apart, and then Tol's.
COLOURS = {
    "gradwire": "#0072b2", "gloo": "#d55e00", "nccl": "#009e73", "mpi": "#cc79a7",
    "tcp": "#e69f00", "ray": "#56b4e9", "grpc": "#332288", "tf-grpc": "#882255",
    "rccl": "#999933", "local": "#8a8a8a", LIMIT: "#222222",
}  # fmt: skip
# There is one for each series of the fullest chart. The first ones are the farthest from each other
# and from the colours of gradwire, gloo, local and the limit, measured in Oklab with normal vision
# and with simulated protanopia, deuteranopia and tritanopia.
_SPARE_COLOURS = (
    "#662266", "#88cc88", "#56b4e9", "#e69f00", "#884444", "#aa4488", "#8888ee",
    "#6622aa", "#88aa88", "#886644", "#332288", "#664400", "#00cccc", "#6644cc",
    "#8866ee", "#444488", "#882255", "#cc79a7", "#999933", "#009e73",
)  # fmt: skip
# These are none of the backends' colours, so that a part of a step is never taken for a backend.
PART_COLOURS = ("#b5d99c", "#d4d9de", "#7a1f2b", "#f2d16b", "#6f7f8f", "#c9a0dc")
_MARKERS = "os^Dv<>PX*"
_DASHES = ("-", ":", "-.")
# The lengths of dashes and gaps, in line widths.
_LIMIT_DASHES = ((4, 2), (8, 2), (2, 2), (8, 2, 2, 2), (4, 5))


def colours(series: list[Series]) -> list[str]:
    """Returns a different colour for each series. A backend's first has its usual colour."""
    usual = {entry.backend: COLOURS[entry.backend] for entry in series if entry.backend in COLOURS}
    spare = iter([colour for colour in _SPARE_COLOURS if colour not in usual.values()])
    return [usual.pop(entry.backend, "") or next(spare) for entry in series]


def line_styles(series: list[Series]) -> list[dict[str, Any]]:
    """Returns matplotlib's line properties for each series.

    The lines can be told apart without colour too: each measured series has its own marker, and
    the series of one backend take turns at the dashes. A limit is dashed and has no marker.
    """
    styles = []
    seen: Counter[str] = Counter()
    for index, (entry, colour) in enumerate(zip(series, colours(series), strict=True)):
        turn = seen[entry.backend]
        seen[entry.backend] += 1
        style: dict[str, Any] = {"color": colour, "linewidth": 1.5}
        if entry.backend == LIMIT:
            style["dashes"] = _LIMIT_DASHES[turn % len(_LIMIT_DASHES)]
        else:
            style["linestyle"] = _DASHES[turn % len(_DASHES)]
            style["marker"] = _MARKERS[index % len(_MARKERS)]
            style["markerfacecolor"] = colour if index < len(_MARKERS) else "white"
        styles.append(style)
    return styles
