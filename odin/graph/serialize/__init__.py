"""The graph as JSON data and named arrays, as docs/formats.md describes it.

Decoding trusts nothing. Each node is rebuilt through its primitive's shape rule, so whatever
loads is as sound as a graph built with the ops, and as safe to turn into C.
"""

from odin.graph.serialize.decoder import decode
from odin.graph.serialize.encoder import encode

__all__ = ["decode", "encode"]
