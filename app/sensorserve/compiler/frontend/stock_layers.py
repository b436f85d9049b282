"""Makes PyTorch's own layers trace to what they compute in evaluation mode."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from sensorserve.compiler.recurrent_shapes import traceable
from sensorserve.torch_internals import assert_async, children_of

aten = torch.ops.aten

_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_ATEN_DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout"
_TRAINS_BY_DEFAULT = {  # With the name of the argument that says so.
    **{getattr(functional, name): ("training", "alpha" not in name) for name in _DROPOUTS.split()},
    **{getattr(torch, name): ("train", True) for name in _ATEN_DROPOUTS.split()},
    **{getattr(aten, name).default: ("train", True) for name in _ATEN_DROPOUTS.split()},
}


def adapt_layers(snapshot: nn.Module) -> None:
    """Changes the layers of a snapshot so that they trace, and answer each row by itself."""
    for layer in list(snapshot.modules()):
        children = children_of(layer)
        for name in [name for name in children if hasattr(nn.Module, name)]:
            children[f"{name}_"] = children.pop(name)  # A method hides it, which trips the tracer.
        if isinstance(layer, nn.TransformerEncoder) and not isinstance(layer, _PaddedEncoder):
            layer.__class__ = _padded(type(layer))
        elif isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            every_row = torch.arange(len(layer.weight), device=layer.weight.device)
            functional.embedding(every_row, layer.weight, None, layer.max_norm, layer.norm_type)
            layer.max_norm = None


class _PaddedEncoder(nn.TransformerEncoder):
    """Answers each row as the stock encoder answers it alone.

    If every row's padding is at its end, the stock one runs on nested tensors, and so gives zeros
    at padded positions. A trace never takes that path.
    """

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding, stock = src_key_padding_mask, super().forward
        may_nest = getattr(self, "use_nested_tensor", False) and src.dim() == 3 and mask is None
        if padding is None or not may_nest or not torch.backends.mha.get_fastpath_enabled():
            return stock(src, mask, padding, is_causal)
        padded = padding != 0
        at_end = torch.arange(src.shape[1], device=src.device) >= (~padded).sum(1, keepdim=True)
        nests = (padded == at_end).all(1, keepdim=True) | (not getattr(self, "mask_check", True))
        hidden = at_end if padding.dtype == torch.bool else torch.where(at_end, -torch.inf, 0)
        padding = torch.where(nests, hidden.to(padding.dtype), padding)
        y = src
        for layer in self.layers:
            y = layer(y, src_key_padding_mask=padding, is_causal=bool(is_causal))
        y = y.masked_fill((nests & at_end)[..., None], 0)
        return y if self.norm is None else self.norm(y)


def _padded(kind: type[nn.TransformerEncoder]) -> type[nn.TransformerEncoder]:
    """Returns the class with `_PaddedEncoder` in the place of the stock encoder."""
    bases = (_PaddedEncoder,) if kind is nn.TransformerEncoder else (kind, _PaddedEncoder)
    return type(kind.__name__, bases, {"__module__": kind.__module__})


def restore_eager_meaning(traced: nn.Module) -> None:
    """Corrects the calls of an fx graph that AOTAutograd would give another meaning."""
    for part in traced.modules():
        if isinstance(part, fx.GraphModule):
            for node in list(part.graph.nodes):
                if _is_idle_dropout(node):  # It returns its argument, which `relu_` then changes.
                    node.replace_all_uses_with(node.args[0] if node.args else node.kwargs["input"])
                    part.graph.erase_node(node)
                elif node.target in (aten._assert_async.default, assert_async):
                    _keep_assertion(node)
            part.recompile()


def _is_idle_dropout(node: fx.Node) -> bool:
    if node.op != "call_function" or node.target not in _TRAINS_BY_DEFAULT:
        return False
    flag, default = _TRAINS_BY_DEFAULT[node.target]
    given: dict[str, Any] = dict(zip(("input", "p", flag), node.args, strict=False)) | node.kwargs
    return given.get(flag, default) is False or bool(given.get("p") == 0)


def _keep_assertion(node: fx.Node) -> None:
    """Gives an assertion a message, since one that has none is removed as dead code."""
    if len(node.args) == 1 and not node.kwargs:
        node.target = aten._assert_async.msg
        node.args = (*node.args, "The module's own assertion failed")


def expand_layers(traced: fx.GraphModule) -> None:
    """Replaces the layers that PyTorch would flatten across rows, unroll, not check or fail on."""
    for node in list(traced.graph.nodes):
        if node.target is aten.one_hot.default and node.args[1:] not in ((), (-1,)):
            node.target = _one_hot
        elif node.target is aten.instance_norm.default and not (node.args[5] and node.args[3]):
            node.target = _instance_norm
        elif getattr(node.target, "overloadpacket", None) is aten.std_mean:
            node.target = _std_mean
        elif getattr(node.target, "overloadpacket", None) is aten.embedding_bag:
            offsets, picked = node.args[2], {user.args[1] for user in node.users if user.users}
            if offsets.target is aten.arange.start_step and offsets.args[0] == 0 and picked <= {0}:
                node.target = _equal_bags
                node.update_arg(2, offsets.args[2])
                for user in [user for user in node.users if user.target is operator.getitem]:
                    user.update_arg(1, 0)
        elif node.op == "call_function":
            node.target = traceable(node.target, node.args, node.kwargs)
    traced.recompile()


def _one_hot(index: Tensor, classes: int) -> Tensor:
    message = f"A class given to one_hot is not from 0 to {classes - 1}"
    aten._assert_async.msg(((index >= 0) & (index < classes)).all(), message)
    return (index[..., None] == torch.arange(classes, device=index.device)).long()


def _std_mean(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = aten.var_mean(x, *args, **kwargs)
    return variance.sqrt(), mean


def _instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    from_input, _, eps, _ = rest
    if from_input:
        return torch.group_norm(x, x.shape[1], weight, bias, eps)
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


def _equal_bags(
    weight: Tensor,
    indices: Tensor,
    length: int,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: Any = None,
) -> tuple[Tensor]:
    """Computes aten.embedding_bag, with the bags' length in the place of their offsets."""
    is_mean, is_max = mode == 1, mode == 2
    bags = indices.reshape(-1, length)
    vectors = functional.embedding(bags, weight)
    if per_sample_weights is not None:
        vectors = vectors * per_sample_weights.reshape(-1, length, 1)
    if padding_idx is None:
        return (vectors.amax(1) if is_max else vectors.mean(1) if is_mean else vectors.sum(1),)
    kept = (bags != padding_idx % len(weight))[..., None]
    if is_max:
        return (vectors.where(kept, -torch.inf).amax(1).where(kept.any(1), 0),)
    total = vectors.where(kept, 0).sum(1)
    return (total / kept.sum(1).clamp(min=1) if is_mean else total,)
