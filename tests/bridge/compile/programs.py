"""Write the source of random modules, each with one loop over time in some of the usual forms."""

# ruff: noqa: E501  (each form is one line of its table)

import random
import textwrap

PRELUDE = """
import collections
import torch
from torch import nn

Pair = collections.namedtuple("Pair", "h c")

def frames(x):
    for t in range(x.shape[1]):
        yield x[:, t]

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))
        self.lstm = nn.LSTM(3, 3)
        self.rate = nn.Parameter(torch.rand(3))
        self.part = nn.Module()
        self.is_gated = {gated}

    def forward(self, x, y):
        B, T, _ = x.shape
        x, y = x * self.rate, y + self.rate[:, None]
        context = x.mean(1)
"""
# x is (batch, time, 3), and y (batch, 3, time). A header gives `a`, and perhaps `t` and `b`.
COUNTED = [
    "range(T)",
    "range(1, T)",
    "range(2, T - 1)",
    "reversed(range(T))",
    "range(T - 1, 0, -1)",
]
HEADERS = [
    ("a in x.transpose(0, 1)", ""),
    ("a in x.unbind(1)", ""),
    ("a in x.split(1, 1)", "a = a.squeeze(1)"),
    ("a in x.chunk(T, dim=1)", "a = a[:, 0]"),
    ("a in reversed(x.unbind(1))", ""),
    ("a in frames(x)", ""),
    ("a in (x[:, i] for i in range(T))", ""),
    ("t, a in enumerate(x.unbind(1))", ""),
    ("t, a in enumerate(frames(x))", ""),
    ("t, a in zip(range(T), x.permute(1, 0, 2))", ""),
    ("a, b in zip(x.unbind(1), y.unbind(2))", "a = a * b"),
    ("t, (a, b) in enumerate(zip(frames(x), y.permute(2, 0, 1)))", "a = a - b"),
]
READS = [
    *("x[:, t]", "x[:, t, :]", "by_time[t]", "y[:, :, t]", "y[..., t]", "x[:, t - 1]"),
    *("x[:, t : t + 1].squeeze(1)", "x[:, t, :1]", "x[:, T - 1 - t]", "x.transpose(0, 1)[t]"),
    *("parts[t]", "context * (t / T)", "0.1 * t", "torch.full((B, 1), t) / 9"),
]
# How a state starts, is read as `h` and `c`, and is written. It is (batch, 3) while it is used.
STATES = [
    ("h, c = Z, Z", "", "h, c = new, other", "h, c"),
    ("s = Z, Z", "h, c = s", "s = new, other", "s"),
    ("s = Pair(Z, Z)", "h, c = s.h, s.c", "s = Pair(new, other)", "s"),
    ("s = {'h': Z, 'c': Z}", "h, c = s['h'], s['c']", "s['h'] = new; s['c'] = other", "s"),
    ("s = {'h': Z, 'c': Z}", "h, c = s['h'], s['c']", "s = {'h': new, 'c': other}", "s"),
    ("s = [Z, Z]", "h, c = s", "s[0], s[1] = new, other", "s"),
    ("self.h = Z; self.part.c = Z", "h, c = self.h, self.part.c", "self.h, self.part.c = new, other", "self.h, self.part.c"),
    ("s = None", "h, c = (Z, Z) if s is None else s", "s = new, other", "s"),
    ("s, r = Z, Z", "h, c = s.clone(), r.clone()", "s.mul_(0.5).add_(new); r += 0.1 * other", "s, r"),
    ("s = torch.zeros(2, B, 3)", "h, c = s[0], s[1]", "s = torch.stack([new, other])", "s"),
    ("s = torch.zeros(2, B, 3)", "h, c = s.clone()", "s[0] = new; s[1] = other", "s"),
    ("s, r = Z.T, torch.zeros(3, 1, B, 1)", "h, c = s.T, r[:, 0, :, 0].T", "s, r = new.T, other.T[:, None, :, None]", "s, r"),
    ("h, c = Z, Z", "", "h, c = new, h", "h, c"),
]  # fmt: skip
BODIES = [
    "new = torch.tanh(self.mix[0](h) + a)",
    "new = torch.sigmoid(a) * h + self.rate * torch.sin(c)",
    "new = a + h\nfor layer in self.mix:\n    new = torch.tanh(layer(new))",
    "new = h\nfor _ in range(3):\n    new = new + 0.2 * (torch.tanh(a + c) - new)",
    "new = a + h\nfor i in range(len(self.mix)):\n    new = torch.sin(self.mix[i](new))",
    "new = self.lstm(a[None], (h[None], c[None]))[0][0]",
    "if self.is_gated:\n    new = torch.sigmoid(a) * torch.tanh(h + 1)\nelse:\n    new = 0.5 * h + a",
    "new = torch.tanh(a + h * context)\nassert torch.isfinite(new).all(), 'it has blown up'",
]
# What comes before the loop, in it, and in the result.
OUTPUTS = [
    ("", "", "None"),
    ("ys = []", "ys.append(new)", "torch.stack(ys, {axis})"),
    ("ys = []", "ys.append(new.unsqueeze({axis}))", "torch.cat(ys, dim={axis})"),
    ("ys = []", "ys += [new * 2]", "torch.cat(ys, -1), ys[len(ys) // 2]"),
    ("ys = []", "ys.append((new, other))", "[torch.stack(z) for z in zip(*ys)]"),
    ("ys = {'u': [], 'v': []}", "ys['u'].append(new); ys['v'].append(a.sum(1))", "torch.stack(ys['u']), torch.stack(ys['v'], 1)"),
    ("ys = collections.defaultdict(list)", "ys['u'].append(other)", "torch.stack(ys['u'][::-1])"),
    ("loss = 0", "loss += (new - a).pow(2).mean()", "loss"),
    ("loss = torch.zeros(3)", "loss = loss + new.sum(0)", "loss"),
    ("", "last = new - a", "last"),
]  # fmt: skip
WRITES = [
    ("out = torch.zeros(B, T, 3)", "out[:, t] = new", "out"),
    ("out = torch.zeros(T, B, 3)", "out[t] = new", "out"),
    ("out = torch.ones(B, 3, T)", "out[:, :2, t] = new[:, 1:]", "out"),
    ("out = torch.zeros(B, T, 3)", "out[:, t : t + 1] = new[:, None]", "out"),
    ("out = x.clone()", "out[:, t] += new", "out"),
    ("out = torch.zeros(B, T + 2, 3)", "out[:, t + 1] = 0.5 * out[:, {before}] + new", "out"),
]


def program(seed):
    """The source of a module `Model`, whose forward takes `x` and `y`."""
    pick = random.Random(seed)
    before, body = ["by_time, parts = x.transpose(0, 1), x.unbind(1)"], []
    if pick.random() < 0.5:
        header = f"t in {pick.choice(COUNTED)}"
        body.append(f"a = {pick.choice(READS[:2])} + {pick.choice(READS)}")
    else:
        header, first = pick.choice(HEADERS)
        body.append(first)
    has_time = header.startswith("t")
    if has_time and pick.random() < 0.4:
        body.append(f"a = a * {pick.choice(READS)}")
    if has_time and pick.random() < 0.25:
        body.append("if t == 0:\n    a = a + 1")
    start, read, write, last = (
        part.replace("Z", "x.new_zeros(B, 3)") for part in pick.choice(STATES)
    )
    before.append(start)
    body += [read, pick.choice(BODIES), "other = 0.5 * c + torch.cos(new)", write]
    results = [last]
    outputs = [pick.choice(OUTPUTS)] if not has_time or pick.random() < 0.7 else []
    outputs += [pick.choice(WRITES)] if has_time and (not outputs or pick.random() < 0.4) else []
    axis = pick.choice(["0", "1", "2", "-1"])
    earlier = "t + 2" if "reversed" in header or "-1)" in header else "t"
    for parts in outputs:
        start, step, result = (
            x.replace("{axis}", axis).replace("{before}", earlier) for x in parts
        )
        before.append(start)
        body.append(step)
        results.append(result)
    loop = textwrap.indent("\n".join(filter(None, body)), "    ")
    lines = [*filter(None, before), f"for {header}:", loop, f"return [{', '.join(results)}]"]
    prelude = PRELUDE.format(gated=pick.random() < 0.5)
    return prelude + textwrap.indent("\n".join(lines), " " * 8) + "\n"
