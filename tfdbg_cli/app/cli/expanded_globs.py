"""Puts back together a glob after --feed that the shell has expanded into many words."""

import itertools
import os
from pathlib import Path

from tfdbg_cli.app.script_files import is_script
from tfdbg_cli.runtimes.feed_files import PATH_SEPARATOR, entries_of, is_tensor_file


def with_globs_joined(words: list[str]) -> list[str]:
    """`--feed a.npz b.npz` becomes --feed with one argument. The words after a script are its own, and stay."""
    if "--feed" not in words[:-1]:
        return words
    start = words.index("--feed") + 1
    if any(word == "-m" or is_script(word) for word in words[:start]):
        return words
    paths = list(itertools.takewhile(_may_be_among_feeds, words[start:]))
    while paths and not _holds_tensors(paths[-1]) and not _is_beside_feeds(paths):
        paths.pop()
    if len(paths) < 2 or not any(map(_holds_tensors, paths)):
        return [*words[: start + 1], *with_globs_joined(words[start + 1 :])]
    return [*words[:start], PATH_SEPARATOR.join(paths), *with_globs_joined(words[start + len(paths) :])]


def _may_be_among_feeds(word: str) -> bool:
    """A model, a script or a recording after the glob is a target."""
    from tfdbg_cli.app.plugins import declared_format

    if word.startswith("-") or not os.path.lexists(word):
        return False
    if os.path.isdir(word):
        return not any(Path(word).glob("**/recording.pb"))
    return is_tensor_file(Path(word)) or not (is_script(word) or declared_format(word))


def _holds_tensors(word: str) -> bool:
    path = Path(word)
    return any(map(is_tensor_file, entries_of(path))) if path.is_dir() else is_tensor_file(path)


def _is_beside_feeds(paths: list[str]) -> bool:
    """Whether the last path is a stray file, such as a README, that `FOLDER/*` matched along with several feeds."""
    return len({os.path.dirname(path) for path in paths}) == 1 and sum(map(_holds_tensors, paths)) > 1
