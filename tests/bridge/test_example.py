import torch

from examples import spiking_digits


def test_spiking_digits_reaches_93_percent():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads wait long for each other beside other tests
    try:
        assert spiking_digits.main(["--epochs", "8"]) >= 0.93
    finally:
        torch.set_num_threads(threads)
