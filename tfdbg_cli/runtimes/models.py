"""Models that tfdbg opens and runs by itself, with no script: their file formats, and their variants for `diff`.

An adapter that has such models lists a ModelFormat in its Plugin (see `declaration.py`). The command line reads these
declarations to build its parser, so a module that holds one imports its framework only inside functions.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tfdbg_cli.core.errors import Unsupported

if TYPE_CHECKING:
    from pathlib import Path

    from tfdbg_cli.runtimes.feeds.signature import Input
    from tfdbg_cli.trace.control import Observer, Plan
    from tfdbg_cli.trace.conversion import Converter
    from tfdbg_cli.trace.model import Execution
    from tfdbg_cli.trace.run import Run
    from tfdbg_cli.trace.values import Value

# The name of the variant that `tfdbg diff MODEL` compares with the unoptimised model.
OPTIMIZED = "optimized"


class RunnableModel(ABC):
    """A model that is loaded into a runtime, and can be run any number of times.

    A subclass writes `name`, `inputs` and `run`. The methods that prepare a feed work from `inputs`. They
    raise BadInput if they cannot, and append to `notices` whatever the user should know, such as a cast.
    """

    label_suffix = ""  # follows the name where `diff` labels a side, as in "model.onnx, compiled"
    needs_statistics = False  # whether `diff` must take each tensor's statistics during the run

    @property
    @abstractmethod
    def name(self) -> str:
        """For messages: the file's path, if there is a file."""

    @property
    def file(self) -> Path | bytes | None:
        """The model's file, or the contents of one, for a variant to load. None if it has neither."""
        return None

    def inputs(self) -> Sequence[Input]:
        """The model's inputs, in its own order."""
        return ()

    @abstractmethod
    def run(self, feed: Mapping[str, Value], observer: Observer, notices: Sequence[str] = ()) -> object:
        """Make one run, which shows the notices. Return what the runtime returned, or raise what it raised."""

    def required_inputs(self) -> Sequence[str]:
        """The names of the inputs that have no default, in the model's order."""
        return [declared.name for declared in self.inputs() if declared.required]

    def read_feed(self, files: Sequence[str], notices: list[str]) -> dict[str, Value]:
        """Read the arguments of --feed, each FILE or NAME=FILE. The result may lack some inputs."""
        from tfdbg_cli.runtimes.feeds.reading import read_feeds

        return read_feeds(files, self._inputs_by_name(), notices)

    def complete_feed(self, given: Mapping[str, Value], shapes: Sequence[str], notices: list[str]) -> dict[str, Value]:
        """Add made-up values for the inputs that `given` lacks. `shapes` are the arguments of --shape."""
        from tfdbg_cli.runtimes.feeds.synthetic import complete_feed

        return complete_feed(self._inputs_by_name(), given, shapes, notices, self._run_unwatched, {})

    def fit_feed(self, label: str, feed: Mapping[str, Value], notices: list[str]) -> dict[str, Value]:
        """Convert another program's feed to this model's names, dtypes and layout. Errors call the model `label`."""
        from tfdbg_cli.runtimes.feeds.fitting import fitted_feed

        return fitted_feed(label, self._inputs_by_name(), feed, notices)

    def _inputs_by_name(self) -> dict[str, Input]:
        return {declared.name: declared for declared in self.inputs()}

    def _run_unwatched(self, feed: Mapping[str, Value]) -> object:
        return self.run(feed, _NoObserver())

    def optimized(self) -> RunnableModel | None:
        """The graph that the runtime's optimiser makes of this model, or None if the runtime cannot give it."""
        return None

    def in_true_float16(self) -> RunnableModel:
        """This model, rounding to float16 after each node as a device would. Raises Unsupported if it cannot."""
        raise Unsupported(f"--true-float16 is for an ONNX model that runs node by node, and {self.name} does not.")


class _NoObserver:
    def run_starting(self, run: Run) -> Plan:
        from tfdbg_cli.trace.control import Plan

        return Plan()

    def node_finished(self, run: Run, execution: Execution) -> None:
        pass

    def run_finished(self, run: Run) -> None:
        pass


@dataclass(frozen=True)
class OpenedModel:
    """A model together with the feed to run it on."""

    model: RunnableModel
    feed: Mapping[str, Value]
    notices: Sequence[str] = ()

    def call(self, observer: Observer) -> object:
        return self.model.run(self.feed, observer, self.notices)


class ModelFormat(ABC):
    """One kind of model, as a file and as a Python object. Opening a file must never run code from it."""

    description: str  # with its article, for use in a sentence: "an ONNX model"
    suffixes: Sequence[str]  # in lower case, with the dot

    def open(self, path: Path, feeds: Sequence[str], shapes: Sequence[str], optimize: bool) -> OpenedModel:
        """Load a file, with the feed that --feed and --shape describe. Raises BadInput for what cannot be used."""
        model = self.load(path, optimize)
        notices: list[str] = []
        feed = model.complete_feed(model.read_feed(feeds, notices), shapes, notices)
        return OpenedModel(model, feed, notices)

    @abstractmethod
    def load(self, target: object, optimize: bool = True) -> RunnableModel:
        """Load a path, or an object that `accepts` is true of. Raises BadInput for a damaged model."""

    def accepts(self, target: object) -> bool:
        """Whether a Python object is a model of this format."""
        return False

    def model_of(self, run: Run) -> OpenedModel | None:
        """The model and the feed of a live run, or None if the run is not of a model of this format."""
        return None

    def converter(self, model: RunnableModel, dtype: str, scratch: Path) -> Converter:
        """Makes narrower versions of a model that `load` gave, for `tfdbg precision`. `scratch` is an empty folder."""
        raise Unsupported(f"tfdbg precision converts ONNX models, and {model.name} is {self.description}.")


@dataclass(frozen=True)
class Variant:
    """Another way to run the models of one format, for `diff` to compare with the usual way.

    `load(model, optimize)` is given a file on the command line, and the model of a live run at the prompt. It raises
    Unsupported if what the variant needs is not installed.
    """

    name: str  # `diff NAME` at the prompt
    format: ModelFormat
    load: Callable[[Path | RunnableModel, bool], RunnableModel]
    flag_help: str | None = None  # if given, `tfdbg diff` has the flag --NAME, with this help
