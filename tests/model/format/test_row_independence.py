"""Whether rows depend on each other is decided from the graph."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import sensorserve
from sensorserve.compiler.graph import Graph, Node, find_op
from sensorserve.compiler.passes import op_families, row_layout
from sensorserve.compiler.passes.row_layout import Rows, around_rows, row_layouts
from sensorserve.compiler.runtime.compiled import Interpreter
from sensorserve.errors import SensorserveError
from sensorserve.model.format.allowed_ops import ATEN, is_allowed
from sensorserve.model.format.row_independence import with_rows_apart
from tests.support.graphs import unguarded_graphs

aten = torch.ops.aten
TABLE = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
LAYERS = nn.ModuleDict(
    {
        "patch": nn.Linear(2, 3),
        "time_major": nn.GRU(4, 3),
        "instance": nn.InstanceNorm1d(6, affine=True),
        "group": nn.GroupNorm(2, 6),
        "attention": nn.MultiheadAttention(4, 2, batch_first=True),
    }
).eval()


def arange(x):
    return torch.arange(x.shape[0])


def patches(x, layers):
    """Folds the channels into the batch, as PatchTST does."""
    folded = x.transpose(1, 2).reshape(-1, 6).unfold(1, 2, 2)
    positions = TABLE[None, :3, :3].repeat(folded.shape[0], 1, 1)
    return (layers.patch(folded) + positions).reshape(x.shape[0], 4, -1).mean(2)


def window_major(x, layers):
    flat = x.transpose(0, 1).reshape(-1, 4)
    return (flat @ TABLE + flat.new_zeros(flat.shape)).reshape(6, -1, 4).mean(0)


def written(x, layers):
    y = x[:, 0].clone()
    y[arange(x), y.argmax(1)] = x[:, 1, 0]
    y[y < 0] = 0
    return y


def two_passes(x, layers):
    both = torch.cat([x[:, 0], -x[:, 1]]) @ TABLE
    return both[: x.shape[0]] * both[x.shape[0] :]


APART = {
    "patches": patches,
    "window-major": window_major,
    "writes by index and by mask": written,
    "two passes in one batch": two_passes,
    "a time-major GRU": lambda x, layers: layers.time_major(x.transpose(0, 1))[1][0],
    "instance and group norm": lambda x, layers: layers.group(layers.instance(x))[:, 0],
    "attention with weights": lambda x, layers: layers.attention(x, x, x)[0][:, -1],
    "a step chosen for each row": lambda x, _: x[arange(x), x[..., 0].argmax(1)],
    "steps chosen for each row": lambda x, _: x[arange(x)[:, None], x[:, 0].argsort(1), 0],
    "a CLS token": lambda x, _: torch.cat([TABLE[:1].expand(x.shape[0], 1, 4), x], 1).mean(1),
    "a stacked ensemble": lambda x, _: torch.bmm(
        x[:, 0].expand(3, -1, -1), TABLE.expand(3, 4, 4)
    ).mean(0),
    "an ensemble in the batch": lambda x, _: x[:, 0].repeat(3, 1).view(3, -1, 4).sum(0),
    "interleaved copies": lambda x, _: x[:, 0].repeat_interleave(3, 0).view(-1, 3, 4).sum(1),
    "an einsum for each row": lambda x, _: torch.einsum("...wi,ij,...wk->...jk", x, TABLE, x)[:, 0],
    "rows as a product's columns": lambda x, _: (TABLE @ x[:, 0].T).T,
    "distances to fixed points": lambda x, _: torch.cdist(x[:, 0], TABLE),
    "rows as queries": lambda x, _: functional.scaled_dot_product_attention(x[:, 0], TABLE, TABLE),
    "a slice of every row": lambda x, _: x[: x.shape[0], 0].narrow(0, 0, x.shape[0]),
    "a reshape that is undone": lambda x, _: x.reshape(8, -1).relu().reshape(-1, 24),
    "a size worked out from the rows": lambda x, _: x.sum(1) / (x.numel() // x.shape[0]),
}


def rare(x):
    return (x[:, 0] - 50).relu()


MIXED = {
    "einsum": lambda x, _: torch.einsum("bi,cj->bi", x[:, 0], rare(x)),
    "matmul": lambda x, _: x[:, 0] @ (rare(x).T @ rare(x)),
    "linear": lambda x, _: x[:, 0] + functional.linear(rare(x).T, rare(x).T)[0],
    "bmm": lambda x, _: x[:, 0] + torch.bmm(rare(x).T[None], rare(x)[None])[0, 0],
    "_cdist_forward": lambda x, _: x[:, 0] + torch.cdist(rare(x).T, rare(x).T, p=1)[0],
    "add": lambda x, _: x[:, 0] + rare(x).T.reshape(-1, 4),
    "sum": lambda x, _: rare(x).reshape(4, -1).sum(0)[:, None] + x[:, 0],
    "mul": lambda x, _: (rare(x).repeat(2, 1) * rare(x).repeat_interleave(2, 0)).view(-1, 8),
    "index": lambda x, _: x[:, 0][rare(x)[:, 0].long()],
    "embedding": lambda x, _: functional.embedding(rare(x)[:, 0].long(), x[:, 0]),
    "gather": lambda x, _: x[:, 0].gather(0, rare(x).long()),
    "index_put": lambda x, _: x[:, 0].T.index_put((rare(x)[:, 0].long(),), torch.ones(())).T,
    "scatter": lambda x, _: x[:, 0].scatter(1, torch.zeros(1, 1).long(), 0.0),
    "slice": lambda x, _: torch.cat([x[1:, 0], x[:1, 0]]),
    "tril": lambda x, _: x[:, 0].tril(1000),
    "ge": lambda x, _: x[:, 0] * (arange(x) >= 1000)[:, None],
    "floordiv": lambda x, _: x[:, 0] + x.shape[0] // 1000,
    "scaled_dot_product_attention": lambda x, _: functional.scaled_dot_product_attention(
        x[:, 0], TABLE, TABLE, is_causal=True
    ),
}


@pytest.fixture(scope="module")
def graphs():
    cases = APART | MIXED | {"reordered": lambda x, _: x[:, 0].T.reshape(-1, 4)}
    return unguarded_graphs(cases, torch.randn(7, 6, 4), LAYERS)


@pytest.mark.parametrize("name", APART)
@torch.no_grad()
def test_an_ordinary_module_is_accepted(graphs, name):
    x, run = torch.randn(7, 6, 4), Interpreter(with_rows_apart(graphs[name]))
    torch.testing.assert_close(run(x)[0], torch.cat([APART[name](row[None], LAYERS) for row in x]))


@pytest.mark.parametrize("op", MIXED)
def test_a_call_that_mixes_rows_is_named_with_its_line(graphs, op):
    with pytest.raises(ValueError, match=rf"through (aten\.)?{op} \(at {__file__}.*, which"):
        with_rows_apart(graphs[op])


class RareSum(nn.Module):
    def forward(self, x):
        return x + torch.einsum("bi,cj->bi", torch.ones_like(x), (x - 50).relu())


def test_save_refuses_an_einsum_over_the_rows_that_only_rare_readings_show(tmp_path):
    line = RareSum.forward.__code__.co_firstlineno + 1
    with pytest.raises(SensorserveError, match=rf"einsum \(at {__file__}:{line}.*Keep them in"):
        sensorserve.save(RareSum(), torch.randn(8, 3), "m", tmp_path)


def test_a_result_in_another_order_is_refused(graphs):
    with pytest.raises(ValueError, match="in another order"):
        with_rows_apart(graphs["reordered"])


def test_every_allowed_op_has_a_rule():
    without = set()
    for name in ATEN:
        for overload in getattr(aten, name).overloads():
            if (
                is_allowed(op := find_op(f"aten.{name}.{overload}"))
                and name not in row_layout._RULES
            ):
                args = {"pad": [], "normalized_shape": [1]}
                if op_families.worked_along(Node(op), args, "", 2) is None:
                    without.add(name)
    assert without == {"eye", "linspace", "scalar_tensor"}  # These can only count the rows.


def random_call(choose, values):
    """Returns an op and its arguments, which may not fit together."""
    x, other = values[-1], choose.choice(values)
    rank = len(x.shape)
    dim, second = choose.randrange(rank), choose.randrange(rank)
    sizes = choose.sample([-1, *choose.choices([1, 2, 3, 4], k=2)], 3)
    letters = "abcdefgh"[:rank]
    theirs = "".join(choose.sample("abcdefgh"[: max(rank, len(other.shape)) + 1], len(other.shape)))
    kept = "".join(choose.sample(letters, choose.randint(1, rank)))
    return choose.choice(
        [
            (aten.reshape.default, x, sizes),
            (aten.reshape.default, x, [n for n in sizes if n != 1]),
            (aten.flatten.using_ints, x, min(dim, second), max(dim, second)),
            (aten.transpose.int, x, dim, second),
            (aten.unsqueeze.default, x, dim),
            (aten.repeat.default, x, choose.choices([1, 2], k=rank)),
            (aten.repeat_interleave.self_int, x, 2, dim),
            (aten.cat.default, [x, other], dim),
            (aten.stack.default, [x, other], dim),
            (aten.add.Tensor, x, other),
            (aten.matmul.default, x, other),
            (aten.linear.default, x, other),
            (aten.einsum.default, f"{letters},{theirs}->{kept}", [x, other]),
            (aten.sum.dim_IntList, x, [dim], choose.random() < 0.5),
            (aten.cumsum.default, x, dim),
            (aten.flip.default, x, [dim]),
            (aten.slice.Tensor, x, dim, choose.randrange(2), None, choose.randint(1, 2)),
            (aten.select.int, x, dim, 0),
            (aten.unfold.default, x, dim, 2, 1),
            (aten.constant_pad_nd.default, x, choose.choices([0, 0, 1], k=2 * rank)),
        ]
    )


def random_graph(choose, batches):
    """Returns a chain of calls, with the shapes that it has for two batches."""
    nodes = [Node(shape=(None, 4, 3))]
    results = [{nodes[0]: batch} for batch in batches]
    while len(nodes) < 6 and nodes[-1].shape and len(nodes[-1].shape) < 6:
        op, *args = random_call(choose, nodes)
        call = Node(op, tuple(args))
        try:
            ys = [op(*call.mapped(lambda a, r=r: r.get(a, a)).args) for r in results]
        except (RuntimeError, IndexError):
            continue
        if not ys[0].numel():
            continue
        for result, y in zip(results, ys, strict=True):
            result[call] = y
        call.shape = tuple(
            a if a == b else None for a, b in zip(*(y.shape for y in ys), strict=True)
        )
        nodes.append(call)
    return Graph(nodes[:1], nodes[1:], nodes[1:])


def test_a_layout_says_where_each_rows_own_result_is():
    """In random chains, each layout is true. None is missed, until a reshape cuts across rows."""
    choose, generator = random.Random(0), torch.Generator().manual_seed(0)
    x = torch.rand(5, 4, 3, dtype=torch.float64, generator=generator) + 0.5
    accepted = refused = 0
    for _ in range(400):
        graph = random_graph(choose, [x[:2], x[:3]])
        layouts = row_layouts(graph)
        for call in graph.calls:
            run = Interpreter(Graph(graph.inputs, graph.calls, [call]).pruned())
            if isinstance(rows := layouts[call], Rows):
                assert rows_are_at(run, x, around_rows(call, rows)[0]), graph
                accepted += 1
                continue
            refused += 1
            is_whole = all(layouts[y].outer.denominator == 1 for y in call.sources())
            if is_whole and call.shape.count(None) == 1:
                assert not any(rows_are_at(run, x, before) for before in range(1, 25)), graph
            break
    assert accepted > 800
    assert refused > 150


def rows_are_at(run, x, before):
    """Returns whether the result, as [before, rows, after], is that of each row alone."""
    try:
        alone = torch.stack([run(row[None])[0].reshape(before, -1) for row in x], 1)
        return torch.allclose(run(x)[0].reshape(alone.shape), alone)
    except (RuntimeError, IndexError):
        return False
