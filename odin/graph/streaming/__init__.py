"""Cut time: from a graph over a whole sequence to a graph over a chunk, with states and a stride.

`axes` finds the time axis, `timing` follows it through each primitive, and `user_states` finds what
the user's own states carry. `chunking` is the rewrite. It only marks what a chunk recalls: `stream`
makes those marks states with a row axis, and truncated training feeds them in its own way.
`delaying` first makes a graph that looks ahead run late; `rings` then keeps long pasts in place.
"""

__all__: list[str] = []
