"""The one model of what work costs on a processor. Passes and kernels compare their choices by it.

The unit is a multiply-add of a large product, of which a core does about 100 in a nanosecond.
"""

ELEMENT_WORK = 8  # an element-wise result
