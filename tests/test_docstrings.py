"""Every public function and class has an example, and the examples run."""

import doctest

import pytest
import torch

import pmt

MODULES = pmt, pmt.checkpoint, pmt.files, pmt.interop, pmt.optim, pmt.serving
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in MODULES
    for name in module.__all__
    if callable(value := getattr(module, name))
}
# Users get these from a function, whose example shows them, or have nothing to pass to them.
WITHOUT_EXAMPLE = {
    *("pmt.Error", "pmt.CheckpointError", "pmt.ShardError", "pmt.files.Missing"),
    *("pmt.checkpoint.Description", "pmt.files.Location", "pmt.files.locked"),
}


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - WITHOUT_EXAMPLE))
def test_the_examples_in_a_docstring_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = doctest.DocTestFinder().find(PUBLIC[name], globs={"torch": torch, "pmt": pmt})
    assert any(test.examples for test in found)
    runner = doctest.DocTestRunner()
    assert not any(runner.run(test).failed for test in found)
