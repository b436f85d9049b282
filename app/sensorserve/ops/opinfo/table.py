"""The op table: one OpInfo for each op, from which come its checks, tests and benchmarks."""

from sensorserve.ops.opinfo import elementwise, mlp, normalization, plan_steps, plans, products
from sensorserve.ops.opinfo.info import OpInfo

OPS: dict[str, OpInfo] = {
    info.name: info
    for family in (elementwise, normalization, products, mlp, plans, plan_steps)
    for info in family.OP_INFOS
}
