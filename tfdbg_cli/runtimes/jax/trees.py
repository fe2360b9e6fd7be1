"""Names the leaves of pytrees, as `params/Dense_0/kernel`. JAX's own spelling has brackets, which mean a slice here."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import jax

from tfdbg_cli.runtimes.jax.internals import PyTreeDef
from tfdbg_cli.runtimes.unique_names import UniqueNames

_WORD = re.compile(r"[^\s\[\]'\".<>]+")


def readable(path: str) -> str:
    """Turns `params['Dense_0'].kernel` into `params/Dense_0/kernel`."""
    return "/".join(_WORD.findall(path.replace("flat index", "")))


def _leaf_names(root: str, tree: object) -> list[str]:
    return [readable(root + jax.tree_util.keystr(path)) or root for path, _ in jax.tree.leaves_with_path(tree)]


def argument_names(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> list[str]:
    """A name for each leaf of `(args, kwargs)`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    positional = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    roots = [positional[n] if n < len(positional) else f"args[{n}]" for n in range(len(args))]
    named = [*zip(roots, args, strict=True), *sorted(kwargs.items())]
    return unique([name for root, tree in named for name in _leaf_names(root, tree)])


def with_nnx_paths(names: Sequence[str], structure: PyTreeDef) -> list[str]:
    """Names a Flax NNX module's arrays after their attributes. NNX hands them to jit as a numbered list."""
    nnx, better = sys.modules.get("flax.nnx"), list(names)
    if nnx is None or not any("/states/" in name for name in names):
        return better
    with suppress(Exception):  # The numbers stay if this fails, as when two arguments share a variable.
        numbered = structure.unflatten(range(structure.num_leaves))
        for module in jax.tree.leaves(numbered, lambda node: isinstance(node, nnx.NodeStates)):
            if isinstance(module, nnx.NodeStates) and module.states:
                for path, variable in nnx.to_flat_state(
                    nnx.state(nnx.graph.unflatten(module.graphdef, *module.states))
                ):
                    (position,) = jax.tree.leaves(variable)
                    better[position] = "/".join(map(str, (names[position].partition("/states/")[0], *path)))
    return better


def unique(names: Sequence[str]) -> list[str]:
    return list(map(UniqueNames().claim, names))


def nested(structure: PyTreeDef, names: Iterator[str]) -> object:
    """The names, nested as the pytree is. Only lists and dicts are used, so that any screen or file can hold them."""
    if structure.node_data() is None:
        return next(names)
    kind, keys = structure.node_data()
    children = {at: nested(child, names) for at, child in enumerate(structure.children()) if child.num_leaves}
    if kind is dict:
        return {str(keys[at]): child for at, child in children.items()}
    return list(children.values())
