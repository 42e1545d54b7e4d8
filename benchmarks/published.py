"""Published PyTorch models, as their packages build them. Each has a Python loop over time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

FORCINGS = ["rain", "evaporation", "coldest", "warmest", "radiation"]
BASIN_FEATURES = 27


class Published(NamedTuple):
    """`inputs(batch, length)` gives the arguments of `model`, and `output` its main result."""

    model: torch.nn.Module
    inputs: Callable[[int, int], tuple]
    output: Callable[[Any], torch.Tensor]


def _hydrology(name: str, units: int, **options: Any) -> Published:
    from neuralhydrology.modelzoo import get_model
    from neuralhydrology.utils.config import Config

    mass = options.get("mass_inputs", [])
    settings = {
        "model": name,
        "head": "regression",
        "hidden_size": units,
        "dynamic_inputs": [x for x in FORCINGS if x not in mass],
        "static_attributes": [f"feature{i}" for i in range(BASIN_FEATURES)],
        "target_variables": ["flow"],
        "output_dropout": 0.0,
    }

    def inputs(batch: int, length: int) -> tuple:
        forcings = {name: torch.rand(batch, length, 1) for name in FORCINGS}
        forcings["coldest"] -= 0.7
        return ({"x_d": forcings, "x_s": torch.randn(batch, BASIN_FEATURES)},)

    return Published(get_model(Config(settings | options)), inputs, lambda result: result["y_hat"])


def ea_lstm(units: int) -> Published:
    return _hydrology("ealstm", units)


def mc_lstm(units: int) -> Published:
    return _hydrology("mclstm", units, mass_inputs=["rain"])


def hybrid_shm(units: int) -> Published:
    raw = {name: {"centering": None, "scaling": None} for name in [*FORCINGS, "flow"]}
    return _hydrology(
        "hybrid_model",
        units,
        conceptual_model="SHM",
        dynamic_conceptual_inputs=FORCINGS[:4],
        custom_normalization=raw,
        warmup_period=0,
    )


def _sequences(batch: int, length: int) -> tuple:
    return (torch.randn(batch, length, 16),)


def cfc(units: int) -> Published:
    from ncps.torch import CfC

    return Published(CfC(16, units), _sequences, lambda result: result[0])


def ltc(units: int) -> Published:
    from ncps.torch import LTC
    from ncps.wirings import AutoNCP

    return Published(LTC(16, AutoNCP(units, 2)), _sequences, lambda result: result[0])


class SpikingNetwork(torch.nn.Module):
    """Two layers of neurons that keep their voltages themselves, with `init_hidden=True`."""

    def __init__(self, units: int) -> None:
        import snntorch

        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(16, units),
            snntorch.Leaky(0.9, init_hidden=True),
            torch.nn.Linear(units, 10),
            snntorch.Leaky(0.9, init_hidden=True, output=True),
        )

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        for neurons in self.layers[1::2]:
            neurons.reset_mem()
        spikes, voltages = [], []
        for t in range(x.shape[1]):
            spike, voltage = self.layers(x[:, t])
            spikes.append(spike)
            voltages.append(voltage)
        return torch.stack(spikes), torch.stack(voltages)


def spiking(units: int) -> Published:
    return Published(SpikingNetwork(units), _sequences, lambda result: result[1])


def rwkv(units: int) -> Published:
    from transformers import RwkvConfig, RwkvForCausalLM

    model = RwkvForCausalLM(RwkvConfig(vocab_size=256, hidden_size=units, num_hidden_layers=2))
    return Published(
        model, lambda *shape: (torch.randint(256, shape),), lambda result: result.logits
    )


# Each with its units, batch size and length in the benchmark.
MODELS = {
    "neuralhydrology EA-LSTM": (ea_lstm, 64, 32, 365),
    "neuralhydrology MC-LSTM": (mc_lstm, 16, 32, 365),
    "neuralhydrology LSTM with SHM": (hybrid_shm, 64, 32, 365),
    "ncps CfC": (cfc, 64, 32, 100),
    "ncps LTC": (ltc, 32, 32, 100),
    "snnTorch Leaky": (spiking, 128, 32, 100),
    "transformers RWKV": (rwkv, 128, 8, 256),
}
