"""The look-alikes, and the same mistake in other forms, are in `mutations/flow.py`."""

import pytest

from tests.analysis.audit.auditing import assert_finds

pytest.importorskip("jax")


@pytest.mark.parametrize(("index", "read"), [(4, "table[ids]"), (-6, "table[ids]"), (4, "table[ids[1]]")])
def test_the_evidence_gives_the_index_as_the_program_wrote_it(index, read):
    program = f"""
        import jax.numpy as jnp
        table, ids = jnp.arange(4.0), jnp.array([1, {index}])
        print(jnp.sin({read}).sum())  # origin
    """
    evidence = assert_finds(program, "index-out-of-range").evidence
    assert evidence.startswith(f"The index {index} is used on an axis of size 4")
