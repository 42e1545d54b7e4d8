"""Each cell of examples/cells, with a mask and resets, in every mapping that can run it."""

import pytest

from examples.cells import GALLERY
from tests.cuda.mappings import forced, taken
from tests.test_gallery import Trial

CASES = [(name, "elements") for name in ("biquad", "lru")]  # the states of the others mix
CASES += [(name, "blocks") for name in GALLERY]
CASES += [(name, "graph") for name in GALLERY if name != "adaptive"]  # its inner loop ends early


@pytest.mark.parametrize(("name", "mapping"), CASES)
def test_values_and_gradients(name, mapping):
    with forced(mapping):
        assert taken("\n".join(Trial(name).run())) == [mapping] * 2
