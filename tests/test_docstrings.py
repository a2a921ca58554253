"""Every public name says what its arguments are, and has an example that runs."""

import doctest
import inspect
import re

import pytest

from tests.storage.release import public_objects

NAMES = {
    name: value for name, value in public_objects() if name.endswith(f".{getattr(value, '__name__', '')}")
}
PUBLIC = {value.__qualname__: value for value in NAMES.values() if "." not in value.__qualname__}
NEED_DATA = ("AirlineDataModule", "TaxiDataModule", "YearDataModule", "MNISTDataModule")


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_run(name, request):
    if name in NEED_DATA:
        request.getfixturevalue("data_dir")
    examples = [test for test in doctest.DocTestFinder().find(PUBLIC[name], globs={}) if test.examples]
    assert name in [test.name for test in examples]
    for test in examples:
        report = []
        assert not doctest.DocTestRunner().run(test, out=report.append).failed, "".join(report)


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in ("GAPAError", "GAPAWarning")])
def test_every_argument_is_described(name):
    described = re.findall(r"^    \**(\w+): \S", inspect.getdoc(PUBLIC[name]), re.MULTILINE)
    taken = [name for name in inspect.signature(PUBLIC[name]).parameters if not name.startswith("_")]
    assert sorted(described) == sorted(taken)
