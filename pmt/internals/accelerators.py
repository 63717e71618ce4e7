"""GPUs and their streams."""

import torch

# The calls in which GradScaler's scale and overflow flag meet a gradient.
unscale_gradients = torch._amp_foreach_non_finite_check_and_unscale_
fused_steps = torch._fused_sgd_, torch._fused_adagrad_, torch._fused_adam_, torch._fused_adamw_


def _started_gpus() -> list[int]:
    """The CUDA devices that this process has used. Touching another would take memory on it."""
    if not torch.cuda.is_initialized():
        return []
    is_started = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined, unused-ignore]
    return list(filter(is_started, range(torch.cuda.device_count())))


def wait_for_accelerators() -> None:
    """Wait for every device that this process has used, and start none that it has not."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type != "cuda":
        torch.accelerator.synchronize()
    else:
        for index in _started_gpus():
            torch.cuda.synchronize(index)


def current_streams() -> list[torch.Stream]:
    """This thread's stream on each device in use. The current device's comes last."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    if accelerator.type == "cuda":
        devices = _started_gpus()
    else:  # Apple's GPUs, which have one stream, lack this function
        is_started = getattr(torch.get_device_module(accelerator), "is_initialized", None)
        devices = [*range(torch.accelerator.device_count())] if is_started and is_started() else []
    devices.sort(key=lambda index: index == torch.accelerator.current_device_index())
    return [torch.accelerator.current_stream(index) for index in devices]


def stream_of(device: torch.device) -> torch.Stream | None:
    """This thread's stream on a device that has streams."""
    accelerator = torch.accelerator.current_accelerator()
    is_ours = accelerator is not None and accelerator.type == device.type
    return torch.accelerator.current_stream(device.index) if is_ours else None
