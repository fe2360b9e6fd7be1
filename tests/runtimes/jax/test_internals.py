"""One test for each private name of JAX that the adapter relies on."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax._src import api, array, pjit

from tests.runtimes.jax.support import needs_profiler, runs_of
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.jax import adapter, internals, stacks
from tfdbg_cli.runtimes.patching import SharedPatches


@pytest.fixture
def heard():
    events = []

    def dispatch(computation):
        events.append((computation.name, computation.function is not None))
        return computation.run()

    hooks = internals.Hooks(dispatch, lambda array: events.append("read"), events.append, events.append)
    with SharedPatches(partial(internals.apply_hooks, hooks)).applied():
        yield events


def test_config_in_the_jit_key_brings_every_cached_call_back_to_python(heard):
    x = jnp.ones(2)
    jnp.sin(x)
    with internals.intercepting(True):
        jnp.sin(x), jnp.sin(x)
    jnp.sin(x)
    assert heard == [("sin", True)] * 2


def test_jit_primitive_is_how_a_transformed_jit_runs(heard):
    x = jnp.ones(2)
    with internals.intercepting(True):
        jax.vmap(jnp.sin)(x)
    assert heard == [("sin", False)]


def test_infer_params_sees_a_tracing_error(heard):
    x = jnp.ones(2)
    with internals.intercepting(True), pytest.raises(TypeError) as raised:
        jax.jit(lambda x: x.reshape(3))(x)
    assert heard == [raised.value]


@pytest.mark.parametrize("read", [float, str, repr, "{:.2f}".format, lambda x: x.tolist(), lambda x: x.item()])
def test_value_property_is_how_numbers_reach_python(heard, read):
    x = jnp.ones(())
    with internals.intercepting(True):
        read(x)
    assert "read" in heard


def test_trace_state_tells_the_top_level():
    inside = []
    jax.grad(lambda x: inside.append(internals.is_top_level()) or x)(1.0)
    assert inside == [False] and internals.is_top_level()


def test_name_stack_holds_scopes_and_transforms():
    jaxpr = jax.make_jaxpr(jax.grad(jax.named_scope("block")(lambda x: x * x)))(1.0)
    assert internals.scopes_and_transforms(jaxpr.eqns[-1].source_info.name_stack) == (["block"], ["transpose", "jvp"])


def test_traceback_of_an_equation_begins_at_the_traced_function():
    def traced(x):
        return jax.lax.sin(x)

    code, offset = stacks.site_of(jax.make_jaxpr(traced)(1.0).eqns[0].source_info.traceback)[0]
    assert (code, internals.line_of(code, offset)) == (traced.__code__, traced.__code__.co_firstlineno + 1)


def test_current_source_is_the_callers():
    frames = internals.raw_frames(internals.current_source().traceback)
    assert inspect.currentframe().f_code in [code for code, _ in frames]


@needs_profiler
def test_profiler_session_reports_xla_instructions():
    x = jnp.ones(2)
    jnp.sin(x)
    session = internals.start_profiler()
    jnp.sin(x).block_until_ready()
    planes = session.stop_and_get_profile_data().planes
    assert any("hlo_op" in dict(event.stats) for plane in planes for line in plane.lines for event in line.events)


def test_no_patch_is_left_behind():
    def patched():
        return [
            jax.grad,
            jax.vmap,
            dict(vars(pjit)),
            dict(vars(api)),
            internals.JIT_PRIMITIVE.impl,
            array.ArrayImpl._value,
        ]

    before = patched()
    with pytest.raises(KeyboardInterrupt):
        runs_of(lambda: (_ for _ in ()).throw(KeyboardInterrupt))
    assert patched() == before and not internals.is_intercepting()


def test_unsupported_version_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.4.30")
    with pytest.raises(Unsupported, match=r"JAX 0\.6 to 0\.10, and this is 0\.4\.30"):
        adapter.create_decorator(None)
