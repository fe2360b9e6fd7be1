"""What a job does that no op shows: where it makes its weights and optimizers, what it loads, the modes that it sets.

An adapter gathers these only for an audit. None of them holds an object of the framework.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.source import Stack
from tfdbg_cli.trace.values import Value


@dataclass(eq=False)
class OptimizerFacts:
    """An optimizer, or in a runtime with tapes, the request for some weights' gradients."""

    made_at: Stack | None
    steps: int = 0  # how often the program has asked it for an update
    rate: float | None = None  # the largest of its learning rates, at its last step


@dataclass(frozen=True)
class WeightFacts:
    """What is known of a weight when a run that reads it ends."""

    trainable: bool
    is_initial: bool  # nothing was loaded or copied into it, and it was never trained
    is_parameter: bool = True  # false for a buffer, or for a plain tensor that asks for a gradient
    is_unregistered: bool = False  # the model that uses it does not list it among its weights
    gets_gradient: bool | None = None  # None where the trace shows that
    made_at: Stack | None = None
    cast_at: Stack | None = None  # where it was given its dtype, if that was after it was made
    in_eval_mode: bool = False
    optimizer: OptimizerFacts | None = None  # the one that holds it
    earlier_optimizer: OptimizerFacts | None = None  # the last one that was made before it
    missed_by: Stack | None = None  # a load into its model that left it as it was
    is_left_out_on_purpose: bool = False  # that load looks like one of adapters, or of a model that has adapters


@dataclass(frozen=True)
class OptimizerMade:
    optimizer: OptimizerFacts


@dataclass(frozen=True)
class BackwardEnded:
    """A backward pass has stored its gradients beside the weights."""

    stack: Stack


@dataclass(frozen=True)
class GradientsGone:
    """None of the last backward pass's gradients is left, and no optimizer has stepped with them."""

    cleared_at: Stack | None
    noticed_at: Stack
    by_optimizer: bool  # an optimizer found them gone, and not the next backward pass


@dataclass(frozen=True)
class GradientsApplied:
    """An optimizer is about to step, and its weights have gradients."""


@dataclass(frozen=True)
class GradientStopped:
    """The program has cut a tensor off from its history, with no op to show it."""

    tensor_name: str
    stack: Stack


@dataclass(frozen=True)
class GraphsAlive:
    """A backward pass is starting, and the autograd graphs of these earlier steps are still in memory."""

    steps: Sequence[int]
    step: int
    kept_at: Stack | None  # the line that keeps them, once it is known
    stack: Stack


@dataclass(frozen=True)
class ModelCalled:
    """A module with weights is about to be called from outside any other."""

    model: str
    stack: Stack
    in_training_mode: bool
    mode_set_at: Stack | None
    has_modes: bool  # it holds a layer that acts differently in evaluation
    first_op: int  # the position in its run of the op that comes next


@dataclass(frozen=True)
class ModelReplicated:
    """The program has wrapped a model in something that averages its gradients over the ranks."""

    stack: Stack


@dataclass(frozen=True)
class DevicesStepping:
    """One process is about to compute gradients on several devices. Each array has a sample from each device."""

    stack: Stack
    devices: int
    weights: Mapping[str, Sequence[Value]]  # the matrices that the step returns anew, with their optimizer's state
    batch: Sequence[Sequence[Value]]
    shares_gradients: bool


@dataclass(frozen=True)
class ArraysLoaded:
    """The program has read arrays from a file. Each is given by its shape and its `Tensor.sample`."""

    arrays: Sequence[tuple[tuple[int, ...], Value]]
    stack: Stack


@dataclass(frozen=True)
class ArrayInitialised:
    """An array was made from random numbers alone, in a runtime whose weights are plain arrays."""

    sample: Value


Event = (
    OptimizerMade
    | BackwardEnded
    | GradientsGone
    | GradientsApplied
    | GradientStopped
    | GraphsAlive
    | ModelCalled
    | ModelReplicated
    | DevicesStepping
    | ArraysLoaded
    | ArrayInitialised
)


@dataclass
class JobFacts:
    """One for a whole job. Its adapters add to it."""

    events: list[Event] = field(default_factory=list)  # oldest first
    describers: list[Callable[[Tensor], WeightFacts | None]] = field(default_factory=list)  # one for each adapter

    def about(self, weight: Tensor) -> WeightFacts | None:
        """Ask while the tensor's run is being reported. None if no adapter knows it as a weight."""
        return next(filter(None, (describe(weight) for describe in self.describers)), None)
