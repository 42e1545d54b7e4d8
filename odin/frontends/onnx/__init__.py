"""Read ONNX models. Only this package and the writer of ONNX files import `onnx`."""

__all__: list[str] = []
