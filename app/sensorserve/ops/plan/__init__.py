"""Plans: a whole network's steps in one kernel call. csrc/math/plan.h defines them.

`expressions` describes a network, `optimise` and `sharing` rewrite it, and `assemble` gives the
code of `steps`, which the op in `op` runs.
"""
