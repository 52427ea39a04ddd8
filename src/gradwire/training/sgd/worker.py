"""What DistributedSGD runs on its ranks. The user's functions and values travel as pickles."""

import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import msgspec

from gradwire.errors import RankError, UsageError
from gradwire.launch.calls import with_traceback
from gradwire.launch.rank import Rank
from gradwire.training.checkpoint import format
from gradwire.training.plan import Plan
from gradwire.training.trainer import Trainer

# One value in a message may hold 4 GiB.
_PART_BYTES = 2**30


class Answer(msgspec.Struct):
    """The value or the error of a call whose failure does no harm and need not end the ranks."""

    parts: list[bytes] = []
    refusal: str | None = None
    trace: str | None = None


def values_of(answers: list[Answer]) -> list[bytes]:
    """Returns the values of the ranks that gave one, or raises the first rank's error."""
    for rank, answer in enumerate(answers):
        if answer.refusal:
            raise UsageError(answer.refusal)
        if answer.trace:
            raise RankError(f"rank {rank}: {answer.trace}")
    return [b"".join(answer.parts) for answer in answers if answer.parts]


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
    trainer: Trainer = rank.lookup("trainer")
    return trainer


def create(
    rank: Rank, creator: bytes, path: list[str], plan: Plan, devices: int, inside: str
) -> None:
    sys.path[:0] = [each for each in path if each not in sys.path]
    replica = pickle.loads(creator)(*divmod(rank.group.rank, devices))
    rank.cached(
        "trainer", lambda: Trainer(replica, rank.group.with_prefix("sgd"), plan, devices, inside)
    )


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


def _transfer(rank: Rank) -> dict[str, Any]:
    """Returns what this rank holds between the calls that save or restore one checkpoint."""
    held: dict[str, Any] = rank.cached("checkpoint", dict)
    return held


def begin_save(rank: Rank) -> Answer:
    """Answers with the `Outline` of this rank's part. Rank 0's has the state that all share."""
    trainer, index = _trainer(rank), rank.group.rank
    trainer.optimizer.consolidate_state_dict()

    def outline() -> bytes:
        own = trainer.own_state()
        if index == 0:
            writer = format.Writer({**trainer.common_state(), "ranks": [own]})
        else:
            writer = format.Writer(own, f"ranks.{index}")
        _transfer(rank)["writer"] = writer
        return msgspec.msgpack.encode(writer.outline)

    return _attempt(outline)


def next_chunk(rank: Rank, owner: int, count: int) -> Answer:
    """Answers with the next `count` bytes of its tensors if this rank is `owner`."""
    if rank.group.rank != owner:
        return Answer()
    return _attempt(lambda: _transfer(rank)["writer"].read(count))


def begin_restore(rank: Rank, name: str) -> None:
    _transfer(rank)["reader"] = format.Reader(name)


def add_chunk(rank: Rank, chunk: bytes) -> Answer:
    return _attempt(lambda: _transfer(rank)["reader"].add(chunk))


def check_checkpoint(rank: Rank) -> Answer:
    """Verifies what has arrived. `restore` follows only if it is intact and fits every rank."""
    held = _transfer(rank)

    def check() -> None:
        held["state"] = held.pop("reader").finish()
        _trainer(rank).check_fits(held["state"])

    return _attempt(check)


def restore(rank: Rank) -> int:
    _trainer(rank).load(_transfer(rank).pop("state"))
    return _trainer(rank).steps


def end_transfer(rank: Rank) -> None:
    """Frees the memory of a checkpoint that has been saved, or that failed half way."""
    _transfer(rank).clear()
