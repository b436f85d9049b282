"""Holds every use of torch's private interfaces. Check each one before raising the cap on torch.

Those on hot paths are aliases, which cost no extra call and which Dynamo knows by identity.
Dynamo and Inductor take seconds to import, so only the functions that need them import them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C

pytree = _pytree
OpOverload = torch._ops.OpOverload
TorchDispatchMode = _python_dispatch.TorchDispatchMode
is_fake = torch._subclasses.fake_tensor.is_fake
is_known_contiguous = torch._prims_common.is_contiguous_or_false  # It adds no guard on sizes.

any_requires_grad = _C._any_requires_grad
any_autocast_enabled = _C._is_any_autocast_enabled
in_functorch = _C._are_functorch_transforms_active
has_function_mode = _C._is_torch_function_mode_enabled
is_profiling = _C._autograd._profiler_enabled
jit_tracing_state = _C._get_tracing_state  # Cheaper than torch.jit.is_tracing.
has_dispatcher_kernel = _C._dispatch_has_kernel
# The code that torch.compile generates calls these two.
empty_strided_cpu = _C._dynamo.guards._empty_strided_cpu
TensorGuards = _C._dynamo.guards.TensorGuards

_dispatch_mode_count, _is_jit_tracing = _C._len_torch_dispatch_stack, _C._is_tracing
_LEGACY_VMAP = _C._parse_dispatch_key("VmapMode")


def schema_of(op: OpOverload) -> Any:
    """Returns the op's FunctionSchema, which has its `arguments` and `is_mutable`."""
    return op._schema


def unwrap_op(op: OpOverload) -> Callable[..., Any]:
    """Returns the C++ function that calling the op calls, which saves a Python frame."""
    return op._op


def redispatch_below_autograd(op: OpOverload, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    """Passes a call on from the op's Autograd kernel to the next kernel."""
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *arguments)


def bare_apply(function: Any) -> Any:
    """Returns an autograd.Function's `apply`, without its Python wrapper for functorch."""
    return super(torch.autograd.Function, function).apply


def is_recording() -> Any:
    """Returns a true value under a dispatch mode such as make_fx, jit.trace or forward-mode AD."""
    return _dispatch_mode_count() or _is_jit_tracing() or forward_ad._current_level >= 0


# What a tensor guard does not see: a function that counts the dispatch modes, and the module and
# the name of the forward-mode AD level. It does see jit.trace and the transforms, in the thread's
# dispatch keys.
UNGUARDED_STATE = _dispatch_mode_count, forward_ad, "_current_level"


def in_transform() -> bool:
    """Returns whether torch.func is running, or the legacy vmap behind `vectorize=True`."""
    return bool(_C._dispatch_tls_is_dispatch_key_included(_LEGACY_VMAP) or in_functorch())


@contextmanager
def jit_trace_paused() -> Iterator[None]:
    """Hides a block from `torch.jit.trace`, which warns about every comparison of sizes."""
    state = jit_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


def is_lazy(x: Tensor) -> bool:
    """Returns whether the tensor's memory may not hold its values, as in a negated view."""
    return x.is_neg() or x._is_zerotensor() or torch._is_functional_tensor(x)


def children_of(module: nn.Module) -> dict[str, Any]:
    """Returns the module's children by name, many times as fast as attribute lookup."""
    return module._modules


def plain_parameters(modules: Iterable[nn.Module]) -> list[dict[str, Any]] | None:
    """Returns each module's parameters by name, or None if a hook or a patched `forward` runs."""
    if (
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    ):
        return None
    parameters = []
    for module in modules:
        if "forward" in module.__dict__ or module._forward_hooks or module._forward_pre_hooks:
            return None
        if module._backward_hooks or module._backward_pre_hooks:
            return None
        parameters.append(module._parameters)
    return parameters


def unwrap_compiled(module: nn.Module) -> nn.Module:
    """Returns the module that `torch.compile` wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def symbol_and_guards(size: torch.SymInt) -> tuple[Any, list[Any]]:
    """Returns a traced size's SymPy symbol, and the conditions that the trace relied on."""
    return size.node._expr, [guard.expr for guard in size.node.shape_env.guards]


def traced_value(number: Any) -> Any:
    """Returns what a traced size, or a number worked out from one, is for the trace's example."""
    return number.node.hint


@contextmanager
def export_paused() -> Iterator[None]:
    """Hides a block from `torch.export`, so that its calls run on real tensors."""
    with _python_dispatch._disable_current_modes(), _C.DisableTorchFunction():
        yield


def import_dynamo() -> Any:
    """Imports Dynamo, the tracer of `torch.compile`, and returns it."""
    import torch._dynamo

    return torch._dynamo


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def compile_afresh(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles through a new code object, since Dynamo refuses to compile one a ninth time."""
    call = FunctionType(_call.__code__.replace(), dict(globals()))
    return partial(torch.compile(call, fullgraph=True, dynamic=False, **options), function)


def aot_autograd(**compilers: Any) -> Callable[..., Callable[..., Any]]:
    """Returns a Dynamo back end that hands graphs of ATen ops to these compilers."""
    from torch._dynamo.backends import common

    return common.aot_autograd(**compilers)


assert_async = torch._assert_async


def static_input_indices() -> Sequence[int]:
    """Returns which inputs of the graph that is being compiled are parameters and buffers."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    return metadata.static_input_indices if metadata else ()


def limit_inductor_threads(count: int) -> None:
    """Makes Inductor compile on at most this many threads."""
    from torch._inductor import config

    config.compile_threads = min(config.decide_compile_threads(), count)


def keep_saved_tensors() -> None:
    """Stops compiled backward passes from reusing saved tensors' memory, so each can run twice."""
    from torch._functorch import config

    config.donated_buffer = False
