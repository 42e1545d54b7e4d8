"""`torch.stft` and `torch.istft` in other torch functions. PyTorch's own read strides and sizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad


def _centred(window: Any, length: int | None, n_fft: int, like: torch.Tensor) -> torch.Tensor:
    """The window, in the middle of `n_fft` samples."""
    if window is None:
        window = torch.ones(length or n_fft, dtype=like.real.dtype, device=like.device)
    spare = n_fft - window.shape[0]
    return pad(window, (spare // 2, spare - spare // 2))


def _stft(
    input: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> torch.Tensor:
    """As `torch.stft`."""
    if align_to_window:
        raise NotImplementedError("the bridge has no rule for torch.stft with align_to_window")
    x = pad(input.unsqueeze(-2), (n_fft // 2,) * 2, pad_mode).squeeze(-2) if center else input
    frames = x.unfold(-1, n_fft, hop_length or n_fft // 4) * _centred(window, win_length, n_fft, x)
    is_half = not frames.is_complex() if onesided is None else onesided
    transform = torch.fft.rfft if is_half else torch.fft.fft
    spectra: torch.Tensor = transform(frames, norm="ortho" if normalized else None).mT
    is_complex = frames.is_complex() if return_complex is None else return_complex
    return spectra if is_complex else torch.view_as_real(spectra)


def _istft(
    input: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> torch.Tensor:
    """As `torch.istft`, for a window that it can invert."""
    hop, window = hop_length or n_fft // 4, _centred(window, win_length, n_fft, input)
    inverse = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = inverse(input.mT, n_fft, norm="ortho" if normalized else None) * window
    count = frames.shape[-2]
    total, start = n_fft + hop * (count - 1), n_fft // 2 if center else 0
    end = total - start if length is None else start + length

    def added(x: torch.Tensor) -> Any:
        shape = [*x.shape[:-2], total]
        return torch.ops.aten.unfold_backward(x, shape, len(shape) - 1, n_fft, hop)[..., start:end]

    signal: torch.Tensor = added(frames) / added((window * window).expand(count, n_fft))
    return signal if length is None else pad(signal, (0, length - signal.shape[-1]))


SHORT_TIME: dict[Any, Callable[..., torch.Tensor]] = {
    **dict.fromkeys((torch.stft, torch.Tensor.stft), _stft),
    **dict.fromkeys((torch.istft, torch.Tensor.istft), _istft),
}
