"""Makes one weight's update again after the fact, for a model that is too large to copy before every update."""

from collections import defaultdict
from copy import deepcopy
from typing import Any

import torch

from tfdbg_cli.runtimes.torch.capture.names import is_readable
from tfdbg_cli.runtimes.torch.light.tape.state import random_state, set_random_state

_SETTINGS = (bool, int, float, str, type(None))


def stand_in_for(
    optimizer: torch.optim.Optimizer, weight: torch.Tensor, is_first: bool
) -> torch.optim.Optimizer | None:
    """An optimizer that holds only a copy of the weight, and whose `step` makes the same elements non-finite.

    The values from before the update are gone, so it starts from those after it, with zeros for the non-finite ones.
    In the optimizer's first update, it starts with no state. None if the fault does not come back in this way.
    """
    if not is_readable(weight) or weight.grad is None:
        return None
    states = random_state()
    try:
        trial = _copy(optimizer, weight, is_first)
        trial.step()
        is_same = torch.equal(only_weight_of(trial).isfinite(), weight.isfinite())
        del trial
        return _copy(optimizer, weight, is_first) if is_same else None
    except Exception:  # the optimizer needs more than its settings and state, or memory has run out
        return None
    finally:
        set_random_state(states)


def only_weight_of(stand_in: torch.optim.Optimizer) -> torch.Tensor:
    weight: torch.Tensor = stand_in.param_groups[0]["params"][0]
    return weight


def _copy(optimizer: torch.optim.Optimizer, weight: torch.Tensor, is_first: bool) -> torch.optim.Optimizer:
    """It shares nothing with the real one, so an optimizer that wraps another cannot step that one again."""
    group = next(group for group in optimizer.param_groups if any(member is weight for member in group["params"]))
    copy = torch.nn.Parameter(_finite_copy(weight))
    copy.grad = deepcopy(weight.grad)
    state: defaultdict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
    if not is_first:
        state[copy] = {key: _finite_copy(member) for key, member in optimizer.state.get(weight, {}).items()}
    settings = deepcopy({key: setting for key, setting in group.items() if key != "params"})
    members: dict[str, Any] = {key: member for key, member in vars(optimizer).items() if isinstance(member, _SETTINGS)}
    members |= {"defaults": deepcopy(optimizer.defaults), "state": state}
    stand_in = object.__new__(type(optimizer))
    torch.optim.Optimizer.__setstate__(stand_in, {**members, "param_groups": [{**settings, "params": [copy]}]})
    return stand_in


def _finite_copy(member: Any) -> Any:
    return member.detach().nan_to_num(0.0, 0.0, 0.0) if isinstance(member, torch.Tensor) else deepcopy(member)
