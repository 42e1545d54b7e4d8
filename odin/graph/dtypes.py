"""The dtypes, by kind."""

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64")
NUMBERS = FLOATS + INTEGERS
DTYPES = (*NUMBERS, "bool")
# No value of a user's graph has it. A kernel may get weights in it, and reads them as float32.
INT8 = "int8"
KINDS = {**dict.fromkeys(FLOATS, "float"), **dict.fromkeys(INTEGERS, "int"), "bool": "bool"}
