"""An HTTP server for exports, which speaks the Open Inference Protocol (see docs/serving.md)."""

import importlib.util

import pmt

_NEEDED = "starlette", "uvicorn", "prometheus_client", "msgspec"
if _missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
    raise pmt.Error(f"the server needs {', '.join(_missing)}: pip install 'torch-pmt[serve]'")

from pmt.server.app import create_app  # noqa: E402

__all__ = ["create_app"]
