"""Notes where the program detached a tensor, so that `diff` can name the line at which a gradient stops."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

import torch

from tfdbg_cli.runtimes.torch.capture.ops import Call
from tfdbg_cli.runtimes.torch.capture.storage import StorageTable
from tfdbg_cli.trace.ops.details import DETACHED_AT


def is_written_detach(caller: FrameType) -> bool:
    """Whether the frame is at `.detach()` or `.data`. Autograd runs the same op on each output that it saves."""
    code = caller.f_code
    if "detach" not in code.co_names and "data" not in code.co_names:
        return False
    return _last_name(code, caller.f_lasti) in ("detach", "data")


def note_detach(storages: StorageTable, line: str, native: torch.Tensor) -> None:
    tensor = storages.known(native)
    call = tensor.producer.node.attributes if tensor and tensor.producer else None
    if isinstance(call, Call):
        call.extra = {**(call.extra or {}), DETACHED_AT: line}


@lru_cache(maxsize=4096)
def _last_name(code: CodeType, offset: int) -> object:
    """The last name that the code loads up to this instruction. For a call with no arguments, it is the method's."""
    loads = [load for load in dis.get_instructions(code) if load.offset <= offset and "LOAD" in load.opname]
    is_attribute = loads and loads[-1].opname in ("LOAD_ATTR", "LOAD_METHOD")
    if not is_attribute or (loads[-1].argval == "data" and loads[-1].offset != offset):
        return None
    return loads[-1].argval
