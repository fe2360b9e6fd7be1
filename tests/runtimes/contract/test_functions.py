"""What `wrap` returns for a function, on every runtime that takes one."""

import importlib
from functools import partial
from multiprocessing.reduction import ForkingPickler

import pytest

from tests.support import Collector
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.runtimes.adapter import Attachment

ARRAY_MODULES = {"torch": "torch", "jax": "jax.numpy", "tensorflow": "tensorflow"}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("runtime", ARRAY_MODULES)
def test_a_wrapped_function_is_a_method_with_its_own_name(runtime, named):
    pytest.importorskip(runtime)
    arrays, collector = importlib.import_module(ARRAY_MODULES[runtime]), Collector()

    def scale(self, x):
        """Multiply by the factor."""
        return x * self.factor

    class Model:
        factor = 3.0
        apply = decorate(scale, Attachment(collector), runtime if named else None)

    assert float(Model().apply(arrays.ones(()))) == 3
    assert (Model.apply.__name__, Model.apply.__doc__, len(collector.runs)) == ("scale", scale.__doc__, 1)


def double(x):
    return x * 2


@partial(decorate, attachment=Attachment(Collector()))
def triple(x):
    return x * 3


def test_a_wrapped_function_can_be_sent_to_another_process():
    assert ForkingPickler.loads(ForkingPickler.dumps(decorate(double, Attachment(Collector())))) is double
    assert ForkingPickler.loads(ForkingPickler.dumps(triple)) is triple
