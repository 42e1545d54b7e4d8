"""The dtypes, by kind."""

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64")
NUMBERS = FLOATS + INTEGERS
DTYPES = (*NUMBERS, "bool")
# No value of a user's graph has it. A kernel may get weights in it, and reads them as float32.
INT8 = "int8"
LEVEL_UNIT = 2.0**-16  # what 1 in int8 counts for in a `DOT`, so that its sums do not overflow
KINDS = {**dict.fromkeys(FLOATS, "float"), **dict.fromkeys(INTEGERS, "int"), "bool": "bool"}
