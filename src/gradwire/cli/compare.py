"""`gradwire compare`."""

from gradwire.errors import GradwireError, UsageError
from gradwire.options import flags, parsing
from gradwire.units import counted, parse_percentage


def compare(
    old: flags.ResultFile, new: flags.ResultFile, *, fail_slower: flags.FailSlower = None
) -> int:
    """Set two results side by side, and say what changed."""
    from gradwire.render.diff import defects, render_comparison, render_gate
    from gradwire.render.terminal import show
    from gradwire.results import diff
    from gradwire.results.loading import load_for_display

    allowed = parsing.optional("--fail-slower", fail_slower, parse_percentage)
    before, after = load_for_display(old), load_for_display(new)
    found = diff.diff_results(before, after)
    show(render_comparison(found, before, after))
    if allowed is None:
        return 0
    enough = found.fewest_launches >= diff.FEWEST_LAUNCHES
    slower = found.slower_than(allowed) if enough else []
    if enough:
        show(render_gate(found, slower, allowed))
    if wrong := defects(found, {"old": before, "new": after}):
        raise GradwireError(f"the gate fails. {wrong[0]}")
    if not enough:
        raise UsageError(
            f"--fail-slower cannot judge a row of {counted(found.fewest_launches, 'launch')}, as "
            f"launches differ by more than rounds do; measure both with --launches "
            f"{diff.FEWEST_LAUNCHES} or more"
        )
    return int(bool(slower))
