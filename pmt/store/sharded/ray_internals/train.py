"""Ray Train's private interfaces. They are apart because only `launch` needs that slow import."""

import contextlib
from typing import Any

import ray
from ray.train.torch import TorchTrainer
from ray.train.torch.config import _TorchBackend

TorchBackend = _TorchBackend


class RayTrainer(TorchTrainer):
    _controller: Any = None

    def _create_default_callbacks(self) -> list[Any]:
        """Drop two callbacks that start actors. One needs the dashboard, the other Ray Data."""
        unwanted = ("PlacementGroupCleanerCallback", "DatasetsCallback")
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [callback for callback in callbacks if type(callback).__name__ not in unwanted]

    def _register_sigint_handler(self, controller: Any) -> None:
        """Install no handler. Ray never removes its own, which makes Ctrl-C exit with status 0."""
        self._controller = controller

    def abort(self) -> None:
        if self._controller is not None:
            with contextlib.suppress(ray.exceptions.RayError):  # the controller ends itself
                ray.get(self._controller.abort.remote(), timeout=30)
