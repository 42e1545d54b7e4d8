"""Generated programs in the three mappings. ODIN_TEST_PROGRAMS and ODIN_TEST_SEED give more."""

import collections
import dataclasses
import os

from tests.cuda.mappings import forced, taken
from tests.graph.loops import scans
from tests.graph.loops.programs import (
    WIDTHS,
    IllConditionedError,
    any_program,
    check,
    expectations,
    vector_program,
)
from tests.graph.loops.test_generated import generated

COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "3"))
ELEMENTWISE = "tanh sigmoid softplus sin erf gaussian log arctan stop add subtract multiply divide"
ELEMENTWISE += " power angle bias scalar custom choose embed relu"
ON_THE_INPUT = "dot softmax cumsum flip normalise joined split max"


def diagonal_program(rng):
    """The elements of a state never meet, though those of the input may."""
    program, width = vector_program(rng), rng.choice(WIDTHS)
    first = (rng.choice(ON_THE_INPUT.split()), 0, len(program.states), width)
    names = rng.choices(ELEMENTWISE.split(), k=rng.randint(2, 7))
    return dataclasses.replace(
        program,
        features=width,
        states=[width] * len(program.states),
        ops=[first, *((name, rng.randint(0, 5), rng.randint(0, 5), width) for name in names)],
        diagonal=True,
        tape=False,
        until=False,
        recompute=None,
    )


def check_programs(count, draw, mappings):
    left_out, loops = [], collections.Counter()

    @generated(count, draw)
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
    loops = check_programs(COUNT, any_program, ["graph", "blocks"])
    assert loops["graph"] >= COUNT / 2 and loops["blocks"] >= COUNT


def test_threads_with_their_own_elements_match_an_unrolled_loop():
    count = max(3, COUNT // 3)
    assert check_programs(count, diagonal_program, ["elements"])["elements"] >= count


@generated(max(3, COUNT // 3), lambda rng: (scans.any_scan(rng), rng.choice(["elements", "graph"])))
def test_scans_with_no_batch_axis_match_an_unrolled_loop(drawn):
    program, mapping = drawn
    with forced(mapping):
        scans.check(*program)
