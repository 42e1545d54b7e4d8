"""The TensorFlow importer. It stores TensorFlow's own graph, and translates that into ODIN's.

An interpreter on NumPy and SciPy runs what ODIN's graph lacks, such as strings, and shapes that
depend on values. Only `sources`, `convert` and `probe` need TensorFlow, and only while importing.
"""

__all__: list[str] = []
