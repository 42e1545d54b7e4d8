"""Decide where a function runs. A device that was asked for is never silently replaced."""

from collections.abc import Iterable

from odin import config
from odin.backend.engines import Engine
from odin.graph.tensor import Tensor


def _numbered(device: str) -> str:
    parsed: str = config.parse("device", device)
    return "gpu:0" if parsed == "gpu" else parsed


def choose_device(nodes: Iterable[Tensor], settings: config.Settings, engine: Engine) -> str:
    """The device that `nodes` ask for, else that of the settings: "cpu" or "gpu:N"."""
    asked = sorted({_numbered(node.device) for node in nodes if node.device is not None})
    if len(asked) > 1:
        raise ValueError(
            f"one function runs on one device, but its parts ask for {' and '.join(asked)}. "
            "Use one device, or a function for each."
        )
    device = asked[0] if asked else _numbered(settings.device)
    if device != "cpu" and device not in (gpus := engine.gpus()):
        raise config.ConfigError(
            f"device {device!r} was asked for, but the {settings.backend} backend finds "
            f"{'only ' + ', '.join(gpus) if gpus else 'no GPU'}. Only the tensorflow and jax "
            'backends can use one, in their CUDA builds. To run here, set device = "cpu".'
        )
    return device
