"""Build a model's C into a program, with warnings as errors, and run it on arrays.

Most of the suite does not optimise, which takes a quarter of the time. ODIN_TEST_CC replaces the
compiler and its flags, and ODIN_TEST_RUNNER is put before the program (an emulator, say).
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from odin import deploy

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
CC = shlex.split(os.environ.get("ODIN_TEST_CC", "cc"))
RUNNER = shlex.split(os.environ.get("ODIN_TEST_RUNNER", ""))
CLANG = [sys.executable, "-m", "ziglang", "cc"]
SECOND_CC = CC if "ODIN_TEST_CC" in os.environ else [*CLANG, "-O0", "-fno-sanitize=all"]

# Every array has memory of its own, of its exact size, for a sanitizer to watch.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"
int main(void) {{
    model_state *s = malloc(sizeof *s);
    size_t sizes[] = {{{sizes}}};
    void *a[{count}];
    for (int i = 0; i < {count}; i++) a[i] = calloc(sizes[i] ? sizes[i] : 1, 1);
    memset(s, 255, sizeof *s);
    model_reset(s);
    for (int row; (row = getchar()) != EOF;) {{
        if (row != '!') {{ /* it starts again */{restarts}
        }}
        memset(s->scratch, 255, sizeof s->scratch);
        for (int i = 0; i < {inputs}; i++)
            if (fread(a[i], 1, sizes[i], stdin) != sizes[i]) return 2;
        putchar(model_run(s{arguments}));
        for (int i = {inputs}; i < {count}; i++) fwrite(a[i], 1, sizes[i], stdout);
    }}
    for (int i = 0; i < {count}; i++) free(a[i]);
    free(s);
    return 0;
}}
"""
RESTART = "\nmemset((char *){0} + row * (sizeof {0} / {1}), 0, sizeof {0} / {1});"


def command(*words, folder, **options):
    """Run a program, which must succeed and have nothing to complain of."""
    done = subprocess.run(words, cwd=folder, capture_output=True, **options)
    assert not done.returncode and not done.stderr, done.stderr.decode(errors="replace")[:5000]
    return done.stdout


def exported(inputs, outputs, **options):
    with tempfile.TemporaryDirectory() as folder:
        deploy.export(Path(folder, "model"), inputs, outputs, **options)
        return deploy.Model(Path(folder, "model"))


def layer_model(layer, shape, dtype=None):
    with tempfile.TemporaryDirectory() as folder:
        deploy.export_layer(Path(folder, "model"), layer, shape, dtype)
        return deploy.Model(Path(folder, "model"))


def each_build(model, calls, compilers, delay=False, resets=()):
    """For each compiler, what each call's arrays give in one stream: status and outputs.

    `resets` maps the number of a call to the row that gets zeros in all states before it.
    """
    with tempfile.TemporaryDirectory() as folder:
        shapes = {name: np.shape(x) for name, x in calls[0].items()}
        model.to_c(Path(folder, "model.c"), shapes, delay=delay)
        header = Path(folder, "model.h").read_text()
        inputs = [name for name in model.inputs if name not in model.states]
        names = [name for name in model.outputs if name not in model.states.values()]
        found = re.findall(r"model_(?:IN|OUT)PUT\d+_SIZE \d+ /\* \S*: (\w+) \((.*)\)", header)
        types = [np.dtype((t, tuple(map(int, re.findall(r"\d+", n))))) for t, n in found]
        states = re.findall(r"model_STATE(\d+)_SIZE \d+ /\* \S*: \w+ \((\d+)", header)
        main = MAIN.format(
            restarts="".join(RESTART.format(f"s->state{i}", rows) for i, rows in states if resets),
            sizes=", ".join(str(x.itemsize) for x in types),
            count=len(types),
            inputs=len(inputs),
            arguments="".join(f", a[{i}]" for i in range(len(types))),
        )
        Path(folder, "main.c").write_text(main)
        given = b"".join(
            (bytes([resets[i]]) if i in resets else b"!")
            + b"".join(np.asarray(call[x], model.inputs[x].dtype).tobytes() for x in inputs)
            for i, call in enumerate(calls)
        )
        record = np.dtype([("", "u1"), *(("", x) for x in types[len(inputs) :])])
        for compiler in compilers:
            command(*compiler, *STRICT, "-c", "model.c", "-o", "model.o", folder=folder)
            sanitizers = [flag for flag in compiler if flag.startswith("-fsanitize=")]
            command(*CC, *sanitizers, "main.c", "model.o", "-lm", "-o", "main", folder=folder)
            data = command(*RUNNER, "./main", folder=folder, input=given)
            yield [
                (status, {name: np.asarray(y) for name, y in zip(names, values, strict=True)})
                for status, *values in np.frombuffer(data, record, len(calls))
            ]


def runs(model, calls, *flags, compiler=CC, **options):
    (found,) = each_build(model, calls, [[*compiler, *flags]], **options)
    return found


def run(model, arrays, *flags, **options):
    """The outputs of one call, which must succeed."""
    ((status, outputs),) = runs(model, [arrays], *flags, **options)
    assert status == 0
    return outputs


def numbered(prefix, items):
    return {f"{prefix}{i}": x for i, x in enumerate(items)}
