"""Readable names for the leaves of pytrees: `params/Dense_0/kernel`, since brackets would read as a slice."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tfdbg_cli.runtimes.unique_names import UniqueNames

OUTPUT = "output"
_WORD = re.compile(r"[^\s\[\]'\".<>]+")


def readable(path: str) -> str:
    """From JAX's own spelling, as `params['Dense_0'].kernel`."""
    return "/".join(_WORD.findall(path.replace("flat index", "")))


def leaf_names(root: str, tree: Any) -> list[str]:
    return [readable(root + jax.tree_util.keystr(path)) or root for path, _ in jax.tree.leaves_with_path(tree)]


def argument_names(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """For the leaves of `(args, kwargs)`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    roots = [positional[n] if n < len(positional) else f"args[{n}]" for n in range(len(args))]
    named = [*zip(roots, args, strict=True), *sorted(kwargs.items())]
    return unique([name for root, tree in named for name in leaf_names(root, tree)])


def unique(names: Sequence[str]) -> list[str]:
    return list(map(UniqueNames().claim, names))


def plain(tree: Any) -> Any:
    """A pytree of names in lists and dicts alone, which any screen or file can hold."""
    if isinstance(tree, str) or tree is None:
        return tree
    if type(tree) in (tuple, list):
        return type(tree)(map(plain, tree))
    if isinstance(tree, Mapping):
        return {str(key): plain(value) for key, value in tree.items()}
    return jax.tree.leaves(tree)
