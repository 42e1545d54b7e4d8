"""How the time of `from_onnx` grows with the number of nodes."""

from collections.abc import Iterator

from onnx import ModelProto, parser

from benchmarks.timing import in_turns, row
from odin import deploy

BLOCK = "s# = Shape(v#)  m# = MatMul(v#, w)  a# = Add(m#, v#)  t# = Tanh(a#)  v@ = Reshape(t#, s#)"
NODES = 500


def chain(nodes: int) -> ModelProto:
    """A model of so many nodes, with a free batch axis."""
    count = nodes // BLOCK.count("=")
    blocks = (BLOCK.replace("#", str(i)).replace("@", str(i + 1)) for i in range(count))
    return parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[B, 2] v0) => (float[B, 2] v{count})'
        f"<float[2, 2] w = {{1, 2, 3, 4}}> {{ {' '.join(blocks)} }}"
    )


def measure() -> Iterator[dict]:
    small, large = chain(NODES), chain(10 * NODES)
    seconds = in_turns(
        {"small": lambda: deploy.from_onnx(small), "large": lambda: deploy.from_onnx(large)}
    )
    label, peer = f"importing {10 * NODES:,} ONNX nodes", f"10 times {NODES} nodes"
    yield row(label, seconds["large"], peer, 10 * seconds["small"], "s")
