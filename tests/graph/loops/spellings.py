"""The ways in which users write one product, for cells that are to be respelt."""

import math
import random

from odin import backend as K


def arranged(x, letters, *groups):
    """`x`, whose axes have `letters`, with an axis for each group of them. Others have size 1."""
    size = dict(zip(letters, K.shape(x), strict=True))
    x = K.transpose(x, [letters.index(c) for c in "".join(groups) if c in letters])
    return K.reshape(x, [math.prod(size.get(c, 1) for c in group) for group in groups])


def by_einsum(a, left, b, right, result):
    return K.einsum(f"{left},{right}->{result}", a, b)


def by_sum(a, left, b, right, result, letters=None):
    """Broadcast, multiply, and add up."""
    letters = letters or "".join(dict.fromkeys(left + right))
    terms = arranged(a, left, *letters) * arranged(b, right, *letters)
    inner = [axis for axis, c in enumerate(letters) if c not in result]
    kept = "".join(c for c in letters if c in result)
    return arranged(K.sum(terms, inner) if inner else terms, kept, *result)


def by_last_axis(a, left, b, right, result):
    """The same, with the terms of each sum along the last axes."""
    return by_sum(a, left, b, right, result, "".join(dict.fromkeys(result + left + right)))


def by_matmul(a, left, b, right, result):
    """With an axis of size 1 for a side that the matrices lack."""
    size = dict(zip(left + right, (*K.shape(a), *K.shape(b)), strict=True))
    batch = "".join(c for c in result if c in left and c in right)
    rows = "".join(c for c in left if c not in right)
    columns = "".join(c for c in right if c not in left)
    inner = "".join(c for c in left if c not in result)
    y = arranged(a, left, *batch, rows, inner) @ arranged(b, right, *batch, inner, columns)
    letters = batch + rows + columns
    return arranged(K.reshape(y, [size[c] for c in letters]), letters, *result)


def swapped(form):
    return lambda a, left, b, right, result: form(b, right, a, left, result)


FORMS = {"einsum": by_einsum, "matmul": by_matmul, "sum": by_sum, "last axis": by_last_axis}
FORMS |= {f"swapped {name}": swapped(form) for name, form in FORMS.items()}


class Speller:
    """Writes products in one of `FORMS`. Given a number, it draws a form for each kind of them."""

    def __init__(self, spelling="einsum"):
        self.spelling = spelling

    def product(self, subscripts, a, b):
        """`einsum(subscripts, a, b)`, in which each letter is in two places or three."""
        name = self.spelling
        if name not in FORMS:
            name = random.Random(f"{name} {subscripts} {b.shape[1:]}").choice(list(FORMS))
        left, right, result = subscripts.replace("->", ",").split(",")
        return FORMS[name](a, left, b, right, result)
