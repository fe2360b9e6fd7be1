"""Works out which files make each feed, when --feed names folders or globs. It opens none of the files."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import counted, first_few, natural_order

SUFFIXES = (".npy", ".npz", ".safetensors", ".json", ".pb")
# Joins the paths that the shell made of one glob into one argument. No path can hold this character.
PATH_SEPARATOR = "\0"
_MOST_NAMED = 3


class FeedFiles(NamedTuple):
    name: str  # the file or the folder, for messages
    arguments: Sequence[str]  # each FILE or NAME=FILE, as `RunnableModel.read_feed` takes them


def feed_files(arguments: Sequence[str], inputs: Collection[str], notes: list[str]) -> list[FeedFiles]:
    """The feeds that the arguments of --feed describe. There is at least one.

    Each argument is a file, a folder or a glob, and may begin with NAME=. A single file is part of every feed. The
    sets of different inputs are paired in order, and several sets for one input are joined. `inputs` are the model's
    input names, and `notes` gains a sentence for files that were left out.
    """
    shared: list[str] = []
    sets: dict[str, list[FeedFiles]] = {}
    for argument in arguments:
        name, location = split_argument(argument, inputs)
        if paths := paths_of(location):
            for input_name, feeds in _sets_in(paths, name, inputs, notes).items():
                sets.setdefault(input_name, []).extend(feeds)
        else:
            shared.append(argument)
    if not sets:
        return [FeedFiles(", ".join(shared), shared)]
    _check_pairing(sets)
    return [
        FeedFiles(", ".join(part.name for part in parts), [*shared, *(one for part in parts for one in part.arguments)])
        for parts in zip(*sets.values(), strict=True)
    ]


def names_a_set(arguments: Sequence[str]) -> bool:
    """Whether any argument of --feed is a folder or a glob."""
    return any(paths_of(split_argument(argument, ())[1]) for argument in arguments)


def split_argument(argument: str, inputs: Collection[str]) -> tuple[str, str]:
    """The input's name, which may be empty, and the rest. Names and paths may both hold an equals sign."""
    name = max((known for known in inputs if argument.startswith(f"{known}=")), key=len, default="")
    is_path = PATH_SEPARATOR in argument or os.path.exists(argument) or "=" not in argument or glob.glob(argument)
    if not (name or is_path):
        name = argument.partition("=")[0]
    return name, os.path.expanduser(argument.removeprefix(f"{name}="))


def paths_of(location: str) -> list[Path]:
    """What a folder or a glob stands for, in natural order. Empty for a single file, which need not exist."""
    if PATH_SEPARATOR in location:
        return _in_natural_order(location.split(PATH_SEPARATOR))
    if os.path.isdir(location):
        return [Path(location)]
    if os.path.exists(location) or glob.escape(location) == location:
        return []
    if matches := glob.glob(location, recursive=True):
        # `**` matches a folder and also what is in it.
        parents = {Path(match).parent for match in matches}
        return [path for path in _in_natural_order(matches) if path not in parents]
    raise BadInput(f"No file matches {location}.")


def is_tensor_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def is_saved_output(path: Path) -> bool:
    """An ONNX test_data_set_N folder keeps the expected results beside the inputs."""
    return re.fullmatch(r"output_\d+\.pb", path.name) is not None


def entries_of(folder: Path) -> list[Path]:
    """What a folder holds, in natural order, without what is hidden."""
    return _in_natural_order([path for path in folder.iterdir() if not path.name.startswith((".", "__"))])


def _in_natural_order(paths: Sequence[str | Path]) -> list[Path]:
    return sorted(map(Path, paths), key=lambda path: natural_order(str(path)))


def _sets_in(paths: list[Path], name: str, inputs: Collection[str], notes: list[str]) -> dict[str, list[FeedFiles]]:
    """The feeds among `paths`, by the input that they are for. Those under "" say themselves what they are for."""
    place = first_few(list(map(str, paths)), _MOST_NAMED)
    if len(paths) == 1 and paths[0].is_dir():
        name = name or (paths[0].name if paths[0].name in inputs else "")
        paths = entries_of(paths[0])
    files = [path for path in paths if is_tensor_file(path) and not is_saved_output(path)]
    folders = [path for path in paths if path.is_dir() and any(map(is_tensor_file, entries_of(path)))]
    used = files or folders
    if any(folder.name.startswith("test_data_set") for folder in folders):
        files, used = [], folders
    if not used:
        raise BadInput(f"There is no tensor file in {place}. --feed reads {', '.join(SUFFIXES)}.")
    if left_out := {path for path in paths if not is_saved_output(path)} - set(used):
        listed = first_few([path.name for path in paths if path in left_out], _MOST_NAMED)
        notes.append(f"Not used as an input: {listed}.")
    if not (name or files) and all(folder.name in inputs for folder in folders):
        return {folder.name: _sets_in([folder], folder.name, inputs, notes)[folder.name] for folder in folders}
    if not name and _make_one_feed(files, inputs):
        return {"": [FeedFiles(str(files[0].parent), list(map(str, files)))]}
    prefix = f"{name}=" if name else ""
    if files:
        return {name: [FeedFiles(str(path), [f"{prefix}{path}"]) for path in files]}
    return {name: [FeedFiles(str(folder), [f"{prefix}{path}" for path in _inputs_in(folder)]) for folder in folders]}


def _inputs_in(folder: Path) -> list[Path]:
    return [path for path in entries_of(folder) if is_tensor_file(path) and not is_saved_output(path)]


def _make_one_feed(files: Sequence[Path], inputs: Collection[str]) -> bool:
    """Whether each file holds another input of the model, and so they belong together."""
    stems = {path.stem for path in files}
    if len(files) < 2 or len(stems) < len(files):
        return False
    numbered = len(files) <= len(inputs) and all(re.fullmatch(r"input_\d+\.pb", path.name) for path in files)
    return numbered or stems <= set(inputs)


def _check_pairing(sets: dict[str, list[FeedFiles]]) -> None:
    """A file that is missing from one set would silently shift all the later pairs."""
    (first_name, first), *others = sets.items()
    for name, feeds in others:
        if len(feeds) != len(first):
            raise BadInput(
                f"--feed gives {counted(len(first), 'file')} for {first_name or 'the other inputs'}, but "
                f"{len(feeds):,} for {name or 'the other inputs'}. They are paired in order, so give as many of each."
            )
        ours, theirs = ([_last_number(feed.name) for feed in side] for side in (first, feeds))
        if ours != theirs and set(ours) & set(theirs):
            at = next(at for at in range(len(ours)) if ours[at] != theirs[at])
            raise BadInput(
                f"{first[at].name} would be paired with {feeds[at].name}, but their numbers differ. "
                "Give the files of one feed the same number."
            )


def _last_number(path: str) -> int | None:
    numbers = re.findall(r"[0-9]+", Path(path).stem)
    return int(numbers[-1]) if numbers else None
