"""Tells from a step's collectives whether gradients are exchanged, and how often."""

from bisect import bisect
from collections import Counter, defaultdict

from gradwire.tracing.breakdown import CallKey
from gradwire.tracing.trace import Collective, StepTrace

_REDUCTIONS = ("allreduce", "reduce_scatter", "reduce")
# A few metrics take fewer bytes than this.
_METRIC_BYTES = 64


def _could_be_gradients(nbytes: int, parameter_bytes: int, share: float) -> bool:
    """Returns whether so many bytes are more than metrics, and at least `share` of the model."""
    return nbytes >= min(max(share * parameter_bytes, _METRIC_BYTES), parameter_bytes or 2**62)


def exchanges_gradients(trace: StepTrace, parameter_bytes: int) -> bool:
    """Returns whether the step has calls that could carry its gradients or its weights."""
    calls = [call for call in trace.collectives if call.op not in ("broadcast", "barrier")]
    if any(call.role != "other" for call in calls):
        return True
    # Gradients that are compressed by hand may be far smaller than the model.
    return _could_be_gradients(sum(call.bytes or 0 for call in calls), parameter_bytes, 1 / 32)


def repeated_reductions(
    trace: StepTrace, parameter_bytes: int, transfers: dict[CallKey, float]
) -> tuple[int, float]:
    """Returns how many backward passes reduce the same gradients, and what all but one cost.

    Passes count together if no optimizer steps between them and they reduce as many bytes. So the
    two networks of a GAN are told apart.
    """
    passes: defaultdict[int, list[Collective]] = defaultdict(list)
    for call in trace.collectives:
        reduces = call.role == "hook" or (call.op in _REDUCTIONS and call.role != "model")
        if reduces and call.backward_pass:
            passes[call.backward_pass].append(call)
    updates = [phase.end for phase in trace.phases if phase.kind == "optimizer"]
    counts: Counter[tuple[int, int]] = Counter()
    wasted = 0.0
    for calls in passes.values():
        # A trace may lack the sizes, and then the number of calls has to do.
        nbytes = sum(
            call.bytes or 1 for call in calls if call.role != "other" and call.bytes is not None
        )
        by_hand = sum(call.bytes or 0 for call in calls if call.role == "other")
        if not nbytes and _could_be_gradients(by_hand, parameter_bytes, 1 / 4):
            nbytes = by_hand
        if nbytes:
            key = bisect(updates, calls[0].start), nbytes
            counts[key] += 1
            if counts[key] > 1:
                wasted += sum(transfers.get((call.group, call.sequence), 0) for call in calls)
    return max(counts.values(), default=0), wasted
