"""`fp.jit`: a pure step, recorded in CUDA graphs and replayed.

A step runs in Python twice. The first run compiles and logs its operations. The second must issue
the same ones, and on a GPU is captured. Each call then has two halves: the step itself, which
changes no state, and the update of the donated leaves. Between them the host reads what the step
needed, and may do it again with more room.
"""

from fn_parallel.engine.jit.jitted import jit

__all__ = ["jit"]
