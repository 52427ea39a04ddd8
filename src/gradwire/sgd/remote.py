"""What DistributedSGD runs on its ranks. The user's functions and values travel as pickles."""

import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import msgspec

from gradwire.errors import UsageError
from gradwire.launch.calls import with_traceback
from gradwire.launch.rank import Rank
from gradwire.plan.plan import Plan
from gradwire.sync import checkpoint
from gradwire.sync.trainer import Trainer

# One value in a message may hold 4 GiB.
_PART_BYTES = 2**30


class Answer(msgspec.Struct):
    """Of a call whose failure leaves the ranks as they were, so that it need not end them."""

    parts: list[bytes] = []
    refusal: str | None = None
    trace: str | None = None


def in_parts(data: bytes) -> list[bytes]:
    return [data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES)]


def _attempt(produce: Callable[[], bytes | None]) -> Answer:
    try:
        return Answer(in_parts(produce() or b""))
    except UsageError as error:
        return Answer(refusal=str(error))
    except Exception as error:
        return Answer(trace=with_traceback(error))
    finally:
        sys.stdout.flush()


def _trainer(rank: Rank) -> Trainer:
    trainer: Trainer = rank.kept("trainer")
    return trainer


def create(
    rank: Rank, creator: bytes, path: list[str], plan: Plan, devices: int, inside: str
) -> None:
    sys.path[:0] = [each for each in path if each not in sys.path]
    replica = pickle.loads(creator)(*divmod(rank.group.rank, devices))
    rank.keep("trainer", lambda: Trainer(replica, rank.group.within("sgd"), plan, devices, inside))


def step(rank: Rank, fetch_loss: bool) -> float:
    loss = _trainer(rank).step()
    return loss.item() if fetch_loss else 0.0


def warm_up(rank: Rank) -> None:
    _trainer(rank).exchange()


def apply(rank: Rank, function: list[bytes], every: int) -> Answer:
    """On every `every`-th rank."""
    if rank.group.rank % every:
        return Answer()
    trainer = _trainer(rank)
    return _attempt(lambda: cloudpickle.dumps(trainer.apply(pickle.loads(b"".join(function)))))


def own_state(rank: Rank) -> Answer:
    trainer = _trainer(rank)
    trainer.optimizer.consolidate_state_dict()
    return _attempt(lambda: checkpoint.encode(trainer.own_state()))


def save(rank: Rank, own_states: list[bytes]) -> Answer:
    def produce() -> bytes:
        ranks = [
            checkpoint.decode(each, "a rank's state", checkpoint.OWN_PARTS) for each in own_states
        ]
        return checkpoint.encode({**_trainer(rank).common_state(), "ranks": ranks})

    return Answer() if rank.group.rank else _attempt(produce)


def check(rank: Rank, parts: list[bytes], name: str) -> Answer:
    """Holds the checkpoint for `restore`, which follows only if it fits every rank."""
    held: list[dict[str, Any]] = rank.keep("checkpoint", list)

    def hold() -> None:
        held.clear()
        _trainer(rank).check_fits(state := checkpoint.decode(b"".join(parts), name))
        held.append(state)

    return _attempt(hold)


def restore(rank: Rank) -> int:
    _trainer(rank).load(rank.kept("checkpoint").pop())
    return _trainer(rank).steps
