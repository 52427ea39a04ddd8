"""Holds the calls that DistributedSGD runs on its ranks. The user's objects travel as pickles."""

import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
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


class Reply(msgspec.Struct):
    """Holds the value or the error of a call whose failure need not end the ranks."""

    parts: list[bytes] = []
    usage_error: str | None = None
    trace: str | None = None


def values_of(replies: list[Reply]) -> list[bytes]:
    """Returns the values of the ranks that gave one, or raises the first rank's error."""
    for rank, reply in enumerate(replies):
        if reply.usage_error:
            raise UsageError(reply.usage_error)
        if reply.trace:
            raise RankError(f"rank {rank}: {reply.trace}")
    return [b"".join(reply.parts) for reply in replies if reply.parts]


def in_parts(data: bytes) -> list[bytes]:
    """Splits `data` into parts that each fit in one value of a message."""
    return [data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES)]


def _reply_from(produce: Callable[[], bytes | None]) -> Reply:
    """Runs `produce`, and returns its bytes or its exception as a reply."""
    try:
        return Reply(in_parts(produce() or b""))
    except UsageError as error:
        return Reply(usage_error=str(error))
    except Exception as error:
        return Reply(trace=with_traceback(error))
    finally:
        sys.stdout.flush()


def _trainer(rank: Rank) -> Trainer:
    trainer: Trainer = rank.lookup("trainer")
    return trainer


def create(
    rank: Rank, creator: bytes, path: list[str], plan: Plan, devices: int, inside: str
) -> None:
    """Calls the user's `model_creator`, and keeps a `Trainer` for its replica.

    `path` has the entries of the caller's `sys.path`, which unpickling may need.
    """
    sys.path[:0] = [each for each in path if each not in sys.path]
    replica = pickle.loads(creator)(*divmod(rank.group.rank, devices))
    group = rank.group.with_prefix("sgd")
    rank.cached("trainer", lambda: Trainer(replica, group, plan, devices, inside))


def step(rank: Rank, fetch_loss: bool) -> float:
    loss = _trainer(rank).step()
    return loss.item() if fetch_loss else 0.0


def warm_up(rank: Rank) -> None:
    _trainer(rank).exchange()


def apply(rank: Rank, function: list[bytes], every: int) -> Reply:
    """Runs the user's pickled function on the replica, if this rank is a multiple of `every`."""
    if rank.group.rank % every:
        return Reply()
    trainer = _trainer(rank)
    return _reply_from(lambda: cloudpickle.dumps(trainer.apply(pickle.loads(b"".join(function)))))


def enter_shared_weights(rank: Rank) -> None:
    trainer, block = _trainer(rank), ExitStack()
    block.enter_context(trainer.optimizer.shared_weights())
    trainer.open_blocks.append(block)


def leave_shared_weights(rank: Rank) -> Reply:
    blocks = _trainer(rank).open_blocks
    return _reply_from(blocks.pop().close) if blocks else Reply()


def _transfer_state(rank: Rank) -> dict[str, Any]:
    """Returns what this rank holds between the calls that save or restore one checkpoint."""
    return rank.cached("checkpoint", dict)


def begin_save(rank: Rank) -> Reply:
    """Replies with the `Manifest` of this rank's part. Rank 0's part includes the shared state."""
    trainer, index = _trainer(rank), rank.group.rank
    trainer.optimizer._step_strategy.consolidate()  # each rank writes the rest of its state itself

    def manifest() -> bytes:
        own = trainer.rank_state()
        if index == 0:
            writer = format.Writer({**trainer.shared_state(), "ranks": [own]})
        else:
            writer = format.Writer(own, f"ranks.{index}")
        _transfer_state(rank)["writer"] = writer
        return msgspec.msgpack.encode(writer.manifest)

    return _reply_from(manifest)


def next_chunk(rank: Rank, owner: int, count: int) -> Reply:
    """Replies with the next `count` bytes of its tensors if this rank is `owner`."""
    if rank.group.rank != owner:
        return Reply()
    return _reply_from(lambda: _transfer_state(rank)["writer"].read(count))


def begin_restore(rank: Rank, name: str) -> None:
    _transfer_state(rank)["reader"] = format.Reader(name)


def add_chunk(rank: Rank, chunk: bytes) -> Reply:
    return _reply_from(lambda: _transfer_state(rank)["reader"].add(chunk))


def check_checkpoint(rank: Rank) -> Reply:
    """Verifies what has arrived. `restore` follows only if it is intact and fits every rank."""
    held = _transfer_state(rank)

    def check() -> None:
        held["state"] = held.pop("reader").finish()
        _trainer(rank).check_fits(held["state"])

    return _reply_from(check)


def restore(rank: Rank) -> int:
    """Loads the checkpoint that was verified, and returns its number of steps."""
    _trainer(rank).load(_transfer_state(rank).pop("state"))
    return _trainer(rank).steps


def end_transfer(rank: Rank) -> None:
    """Frees the memory of a checkpoint that has been saved, or that failed half way."""
    _transfer_state(rank).clear()
