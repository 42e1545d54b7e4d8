import pytest
import torch

from examples import compiled_forecast, spiking_digits


def test_spiking_digits_reaches_93_percent():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads wait long for each other beside other tests
    try:
        assert spiking_digits.main(["--epochs", "8"]) >= 0.93
    finally:
        torch.set_num_threads(threads)


def test_a_compiled_model_reaches_the_loss_of_the_plain_one(capsys):
    plain, compiled = compiled_forecast.main(["--steps", "20"])
    assert capsys.readouterr().out.endswith(": native kernel\n")
    assert compiled == pytest.approx(plain, rel=0.01)
    assert compiled < 0.5
