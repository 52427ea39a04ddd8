"""Defines the command `gradwire compare` and its flags."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gradwire.errors import GradwireError, UsageError
from gradwire.units import counted, parse_percentage


def compare(
    old: Annotated[Path, Argument(readable=False, help="The earlier result, written with --out.")],
    new: Annotated[Path, Argument(readable=False, help="The later result.")],
    fail_slower: float | None = Option(
        None,
        metavar="N%",
        parser=parse_percentage,
        help="Exit with 1 if a row is clearly slower by more than this, has failed or is missing.",
    ),
) -> int:
    """Set two results side by side, and say what changed."""
    from gradwire.render.diff import defects, render_comparison, render_gate
    from gradwire.render.terminal import show
    from gradwire.results import diff
    from gradwire.results.loading import load_for_display

    before, after = load_for_display(old), load_for_display(new)
    found = diff.diff_results(before, after)
    show(render_comparison(found, before, after))
    if fail_slower is None:
        return 0
    enough = found.fewest_launches >= diff.FEWEST_LAUNCHES
    slower = found.slower_than(fail_slower) if enough else []
    if enough:
        show(render_gate(found, slower, fail_slower))
    if wrong := defects(found, {"old": before, "new": after}):
        raise GradwireError(f"the gate fails. {wrong[0]}")
    if not enough:
        raise UsageError(
            f"--fail-slower cannot judge a row of {counted(found.fewest_launches, 'launch')}, as "
            f"launches differ by more than rounds do; measure both with --launches "
            f"{diff.FEWEST_LAUNCHES} or more"
        )
    return int(bool(slower))
