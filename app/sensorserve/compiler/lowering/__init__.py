"""Turns a graph's calls into the expressions of a plan, as they apply to one row.

`rows` finds out whether a call treats each row by itself, and the other modules have a rule for
each op.
"""

from sensorserve.compiler.lowering import elementwise, layers, reductions, views

__all__ = ["elementwise", "layers", "reductions", "views"]
