"""Turns a graph's calls into the expressions of a plan, as they apply to one row.

`fuse` collects the calls for each plan. `rows` and `number_types` find out whether a call can join
one, and the modules that are imported here have a rule for each op.
"""

from sensorserve.compiler.lowering import elementwise, layers, reductions, views

__all__ = ["elementwise", "layers", "reductions", "views"]
