"""Generated programs in the three mappings. ODIN_TEST_PROGRAMS and ODIN_TEST_SEED give more."""

import collections
import dataclasses
import os

from hypothesis import strategies as st

from tests.cuda.mappings import forced, taken
from tests.graph.loops import scans
from tests.graph.loops.programs import WIDTHS, IllConditionedError, check, expectations, programs
from tests.graph.loops.test_generated import generated

COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "6"))
ELEMENTWISE = "tanh sigmoid softplus sin erf gaussian log arctan stop add subtract multiply divide"
ELEMENTWISE += " power angle bias scalar custom choose embed relu"
ON_THE_INPUT = "dot softmax cumsum flip normalise joined split max"


@st.composite
def diagonal_programs(draw):
    """The elements of a state never meet, though those of the input may."""
    program, width, number = draw(programs()), draw(WIDTHS), st.integers(0, 5)
    op = st.tuples(st.sampled_from(ELEMENTWISE.split()), number, number, st.just(width))
    first = (draw(st.sampled_from(ON_THE_INPUT.split())), 0, len(program.states), width)
    return dataclasses.replace(
        program,
        features=width,
        states=[width] * len(program.states),
        ops=[first, *draw(st.lists(op, min_size=2, max_size=7))],
        **{"diagonal": True, "tape": False, "until": False, "recompute": None},
    )


def check_programs(count, strategy, mappings):
    left_out, loops = [], collections.Counter()

    @generated(count, strategy)
    def check_one(program):
        try:
            expected = expectations(program)
        except IllConditionedError:
            left_out.append(program)
            return
        for mapping in mappings:
            with forced(mapping):
                found = taken(check(program, {"fusion": True}, expected=expected))
            loops.update(found)
            if "graph" not in found:  # it cannot have one, so this run had the blocks already
                break
        check(program, {"fusion": False}, expected=expected)

    check_one()
    print(f"{len(left_out)} of {count} programs were left out; loops by mapping: {dict(loops)}")
    assert len(left_out) <= round(0.03 * count), left_out
    return loops


def test_graphs_and_blocks_match_an_unrolled_loop():
    loops = check_programs(COUNT, programs(), ["graph", "blocks"])
    assert loops["graph"] >= COUNT / 2 and loops["blocks"] >= COUNT


def test_threads_with_their_own_elements_match_an_unrolled_loop():
    count = max(4, COUNT // 3)
    assert check_programs(count, diagonal_programs(), ["elements"])["elements"] >= count


@generated(max(4, COUNT // 3), st.tuples(scans.programs, st.sampled_from(["elements", "graph"])))
def test_scans_with_no_batch_axis_match_an_unrolled_loop(drawn):
    program, mapping = drawn
    with forced(mapping):
        scans.check(*program)
