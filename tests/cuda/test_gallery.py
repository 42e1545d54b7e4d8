"""Each cell of examples/cells, with a mask and resets, in every mapping that can run it."""

import pytest

from examples.cells import GALLERY
from tests.cuda.mappings import forced, taken
from tests.test_gallery import Trial


@pytest.mark.parametrize("name", GALLERY)
@pytest.mark.parametrize("mapping", ["elements", "blocks", "graph"])
def test_values_and_gradients(name, mapping):
    with forced(mapping):
        print(name, mapping, taken("\n".join(Trial(name).run())))
