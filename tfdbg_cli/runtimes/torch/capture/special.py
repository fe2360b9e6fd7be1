"""Ops that need special handling: some become several executions, and collectives are awaited."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from tfdbg_cli.runtimes.torch import internals
from tfdbg_cli.runtimes.torch.capture.ops import Op, tensors_in
from tfdbg_cli.trace.ops.kinds import OpKind

Piece = tuple[Op, Sequence[Any]]


def pieces_of(op: Op, args: Sequence[Any]) -> list[Piece]:
    """The executions that one call stands for, each with its arguments."""
    if op.is_foreach and isinstance(args[0], list | tuple):
        # One for each tensor of the lists, or a NaN in one parameter would seem to reach them all.
        count = len(args[0])
        lists = [isinstance(argument, list | tuple) and len(argument) == count for argument in args]
        return [
            (_for_one_tensor(op), [arg[index] if is_list else arg for arg, is_list in zip(args, lists, strict=True)])
            for index in range(count)
        ]
    if op.is_batch_norm and op.argument(args, "training") and op.argument(args, "running_mean") is not None:
        return [(piece, args) for piece in _training_batch_norm(op)]
    if op.is_fused_dropout:
        return [(piece, args) for piece in _fused_dropout(op)]
    return [(op, args)]


def outputs_of(op: Op, returned: Any, written: Sequence[torch.Tensor], index: int) -> list[torch.Tensor]:
    if written or not op.returns:
        return list(written)
    if op.is_fused_dropout:
        return [returned[1 - index]]  # the op returns its mask last
    return tensors_in(returned[index] if op.is_foreach else returned)


@cache
def _for_one_tensor(op: Op) -> Op:
    piece = copy.copy(op)
    piece.short_name, piece.repeatable = op.base_name.strip("_"), False
    if op.kernel.startswith("_amp"):
        piece.writes = op.writes[:1]
    else:
        piece.writes = [index for index in op.writes if op.names[index] != "grads"]
    return piece


@cache
def _training_batch_norm(op: Op) -> tuple[Op, Op]:
    """In training, the running statistics are written and do not reach the output, whatever the schema says."""
    statistics = [op.names.index("running_mean"), op.names.index("running_var")]
    normalize, update = copy.copy(op), copy.copy(op)
    normalize.reads, normalize.unread = [index for index in op.reads if index not in statistics], statistics
    update.reads, update.writes = [0, *statistics], statistics
    update.unread = [index for index in op.reads if index not in update.reads]
    update.short_name, update.kind, update.has_axes, update.repeatable = "running_stats", OpKind.OTHER, False, False
    return normalize, update


@cache
def _fused_dropout(op: Op) -> tuple[Op, Op]:
    """Only the mask is a random draw. The output is computed from the input and the mask, as on the CPU."""
    draw, apply = copy.copy(op), copy.copy(op)
    draw.short_name, draw.kind, draw.reads, draw.unread = "dropout_mask", OpKind.RANDOM, [], [0]
    apply.kind, apply.has_own_dropout = OpKind.ELEMENTWISE, True
    return draw, apply


def await_collective(op: Op, returned: Any) -> None:
    """Wait until a collective's outputs can be read. It may otherwise finish later, on a thread that we do not see."""
    if op.namespace != "c10d":
        for native in tensors_in(returned):
            internals.wait_for_functional_collective(native)
        return
    boxed = returned[-1] if isinstance(returned, tuple) else returned
    if work := torch.distributed.Work.unbox(boxed):
        work.wait()


def group_of(op: Op, args: Sequence[Any]) -> dict[str, str]:
    """As node attributes: the ranks that take part, unless all do."""
    boxed = op.argument(args, "process_group")
    if boxed is not None:
        group = torch.distributed.ProcessGroup.unbox(boxed)
    else:
        name = op.argument(args, "group_name")
        group = internals.process_group_named(name) if isinstance(name, str) else name
    if not torch.distributed.is_initialized() or group.size() == torch.distributed.get_world_size():
        return {}
    return {"group": ",".join(map(str, torch.distributed.get_process_group_ranks(group)))}


def current_rank() -> int | None:
    distributed = torch.distributed
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else None
