"""An image without a C compiler or Python.h is refused exactly when Triton would fail in it."""

import sysconfig

import pytest
import torch

import pmt

pytestmark = pytest.mark.slow

LACKS = {
    "compiler": "neither gcc nor clang is on PATH",
    "named compiler": "cannot run '/no/cc'",
    "headers": "fails on Python.h",
}


@pytest.fixture(autouse=True)
def claims_a_gpu(monkeypatch, tmp_path):
    from triton.runtime.driver import DriverConfig

    def start_driver(config):
        """As CUDA's driver does, but with a module that needs no libcuda."""
        return build("utils")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(DriverConfig, "active", property(start_driver))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)


def build(name):
    from triton.runtime.build import compile_module_from_src

    source = f"""#include <Python.h>
        static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{name}"}};
        PyMODINIT_FUNC PyInit_{name}(void) {{ return PyModule_Create(&module); }}"""
    return compile_module_from_src(src=source, name=name)


def take_away(what, monkeypatch, empty):
    from triton.runtime import build

    if hasattr(build, "_find_compiler"):  # newer versions remember what they have found
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    if what == "compiler":
        monkeypatch.setenv("PATH", str(empty))
    elif what == "named compiler":
        monkeypatch.setenv("CC", "/no/cc")
    else:
        paths = sysconfig.get_paths() | {"include": str(empty)}
        monkeypatch.setattr(sysconfig, "get_paths", lambda *args, **kwargs: paths)


@pytest.mark.parametrize("kind", [pmt.Gpu, pmt.Uvm])
@pytest.mark.parametrize("what", LACKS)
def test_a_store_names_what_triton_lacks(kind, what, monkeypatch, tmp_path):
    take_away(what, monkeypatch, tmp_path)
    needs = rf"(?s)pmt.{kind.__name__} needs a C compiler and Python.h.*{LACKS[what]}"
    with pytest.raises(pmt.Error, match=needs):
        kind("cuda:0")


def test_tritons_cache_stands_in_for_the_compiler_as_far_as_it_goes(monkeypatch, tmp_path):
    from pmt.store.gpu.launching import launch

    def first_launch(name):
        launch({(1,): lambda **_: build(name)}, torch.device("cpu"), 1, ROWS=1)

    build("utils"), build("cached")
    take_away("compiler", monkeypatch, tmp_path)
    pmt.Gpu("cuda:0")
    first_launch("cached")
    with pytest.raises(pmt.Error, match=LACKS["compiler"]):
        first_launch("another")
