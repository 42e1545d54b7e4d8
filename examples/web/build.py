"""Turn the character model of examples/deploy.py into a static page that runs it in WebAssembly.

pip install ziglang
python examples/deploy.py --output char_rnn.safetensors
python examples/web/build.py char_rnn.safetensors site
python -m http.server --bind 127.0.0.1 --directory site
"""

import argparse
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from odin import deploy

HERE = Path(__file__).resolve().parent
# With SIMD, an LSTM needs nothing of libc or libm.
FLAGS = ["-target", "wasm32-freestanding", "-O2", "-msimd128", "-mbulk-memory", "-nostdlib", "-s"]


def build(model_file, site):
    """Write index.html, model.wasm and model.json into the folder `site`."""
    model, site = deploy.Model(model_file), Path(site).resolve()
    if not {"characters", "prompt"} <= model.metadata.keys():
        raise ValueError(f"{model_file} is not a character model; make one with examples/deploy.py")
    site.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        model.to_c(Path(folder, "model.c"), {"ids": (1, 1)})
        compiler = [sys.executable, "-m", "ziglang", "cc", *FLAGS, "-Wl,--no-entry", "-I."]
        sources = ["model.c", HERE / "exports.c"]
        subprocess.run([*compiler, *sources, "-o", site / "model.wasm"], cwd=folder, check=True)
    (site / "model.json").write_text(json.dumps(model.metadata))
    shutil.copyfile(HERE / "index.html", site / "index.html")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a file from examples/deploy.py")
    parser.add_argument("site", help="the folder to write")
    options = parser.parse_args(arguments)
    if importlib.util.find_spec("ziglang") is None:
        parser.exit(1, "error: the compiler for WebAssembly is missing: pip install ziglang\n")
    try:
        build(options.model, options.site)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"Serve it with: python -m http.server --bind 127.0.0.1 --directory {options.site}")


if __name__ == "__main__":
    main()
