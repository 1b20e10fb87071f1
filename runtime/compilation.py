"""Compile acting and the update into one graph each, and fall back to eager execution if that fails."""

import contextlib
import functools
import inspect
import logging
import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn

from runtime.checkpoints import get_device
from runtime.cuda_graphs import CudaGraphFunction, can_capture, extract_counter_function
from runtime.optimizers import get_optimizers, get_parameters
from runtime.signals import CompilationInterrupt, StopSignal


class Compiler:
    """Return callables that run eagerly until `is_enabled()` returns True, and compiled from then on.

    torch.compile's guards retrace a function when a value that it read changes, so an edit always takes effect.
    """

    def __init__(
        self,
        agent: nn.Module,
        *,
        is_enabled: Callable[[], bool],
        use_cuda_graphs: bool,
        stop_signal: StopSignal,
        print_message: Callable[[str], None],
    ) -> None:
        self.agent = agent
        self.is_enabled = is_enabled
        self.use_cuda_graphs = use_cuda_graphs
        self.stop_signal = stop_signal
        self.print_message = print_message
        self.functions: list[Callable] = []  # the forward pass, then the update
        self.compiled_functions: dict[Callable, Callable] = {}
        self.traced_objects: list[object] = []  # the optimizers and their state when compilation began
        self.undo = contextlib.ExitStack()  # reverts the changes to torch's settings and to the optimizers
        self.has_failed = False

    def compile_with_fallback(self, function: Callable) -> Callable:
        self.functions.append(function)
        return functools.partial(self.call, function)

    def call(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        is_stopping_before_compilation = self.stop_signal.is_set and not self.compiled_functions
        if self.has_failed or is_stopping_before_compilation or not self.is_enabled():
            return function(*args, **kwargs)
        try:
            return self.call_compiled(function, *args, **kwargs)
        except (Exception, CompilationInterrupt) as error:
            reason = describe_compile_error(error)
        self.has_failed = True
        self.undo.close()
        result = function(*args, **kwargs)  # if the error is a bug in `function`, it is raised again here
        if not self.stop_signal.is_set:
            self.print_message(f"Training uncompiled, which is slower: {reason}")
        return result

    def call_compiled(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        if not self.compiled_functions:
            self.print_message("Compiling, which takes about a minute the first time.")
            self.start_compilation()
        try:
            return self.compiled_functions[function](*args, **kwargs)
        except Exception:
            if list(map(id, self.get_optimizer_objects())) == list(map(id, self.traced_objects)):
                raise
        self.start_compilation()  # an edit has replaced or cleared an optimizer, as periodic resets do
        return self.compiled_functions[function](*args, **kwargs)

    def start_compilation(self) -> None:
        self.undo.close()
        self.traced_objects = self.get_optimizer_objects()
        self.compiled_functions = compile_functions(self.functions, self.agent, self.use_cuda_graphs, self.undo)

    def get_optimizer_objects(self) -> list[object]:
        optimizers = get_optimizers(self.agent).values()
        return [*optimizers, *(state for optimizer in optimizers for state in optimizer.state.values())]


def compile_functions(
    functions: list[Callable], agent: nn.Module, use_cuda_graphs: bool, undo: contextlib.ExitStack
) -> dict[Callable, Callable]:
    """Configure torch so that losses, gradients and optimizer steps form one graph, and compile each function.

    Every use of torch's private API is in this function. If a release changes one, `Compiler` falls back.
    """
    device = get_device(agent)
    for optimizer in get_optimizers(agent).values():
        # Optimizer.step has a decorator that breaks the graph. Use the same step without it.
        step = optimizer.profile_hook_step(torch.no_grad()(inspect.unwrap(type(optimizer).step)))
        bound_step: Any = functools.partial(step, optimizer)
        bound_step._wrapped_by_lr_sched = True  # with _opt_called, this prevents a false warning from an LR scheduler
        undo.callback(setattr, optimizer, "step", optimizer.step)
        vars(optimizer).update(step=bound_step, _opt_called=True)
        for group in optimizer.param_groups:
            undo.callback(group.update, fused=group.get("fused"), foreach=group.get("foreach"))
            group.update(fused=False, foreach=False)  # the compiler fuses the step itself
            if device.type == "cuda":
                move_param_group_to_gpu(group, optimizer, device)
        for parameter in get_parameters(optimizer):
            parameter.grad = torch.zeros_like(parameter)

    torch.compiler.reset()
    torch._logging.set_logs(dynamo=logging.ERROR)
    logging.getLogger("torch._inductor.scheduler").disabled = True  # it prints pages if there is no C++ compiler
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime is found"

    # Make the agent's counters and coefficients inputs of the graph. Otherwise each new value would be retraced.
    # Sizes, such as obs_dim, stay constants.
    names = [name for name, value in vars(agent).items() if type(value) in (int, float) and not name.endswith("_dim")]
    compiler_config: Any = torch.compiler.config
    undo.enter_context(compiler_config.patch(dynamic_sources=",".join(rf".*\.{name}$" for name in names)))
    undo.enter_context(torch._dynamo.config.patch(trace_autograd_ops=True, allow_unspec_int_on_nn_module=True))
    # A delayed actor makes two graphs. A guard in Python would choose between them only after all the other guards.
    undo.enter_context(torch._dynamo.config.patch(enable_cpp_symbolic_shape_guards=True))

    options: dict[str, Any] = {
        "fallback_random": True,  # sample the same random numbers as eager execution
        "size_asserts": False,  # the guards already check the shapes
    }
    if device.type == "cpu":
        options["cpp_wrapper"] = True  # call the kernels from C++ rather than from Python
        options["cpp_wrapper_build_separate"] = True  # optimise only the kernels, since those calls compile slowly
        options["aot_inductor.enable_line_tables"] = False  # no debug information
        options["cpp.vec_isa_ok"] = True  # skip the test builds for SIMD support
        options["realize_opcount_threshold"] = 5  # compute Adam's bias corrections once, not in each loop iteration
        options["post_grad_fusion_options"] = {"decompose_mm_pass": {}}  # acting on one observation is then one kernel
    if not (use_cuda_graphs and device.type == "cuda") or torch.distributed.is_initialized():
        forward, update = functions
        forward_options = options | {"cpp_wrapper": False}  # for so few kernels, Python's calls are faster
        return {
            forward: torch.compile(forward, fullgraph=True, options=forward_options),
            update: torch.compile(update, fullgraph=True, options=options),
        }

    def compile_cuda_graph(module: fx.GraphModule, example_inputs: list) -> Callable:
        compute_counters = extract_counter_function(module.graph) if can_capture(module.graph) else None
        compiled = torch._inductor.compile(module, example_inputs, options)
        return CudaGraphFunction(compiled, compute_counters, attrgetter("_version")) if compute_counters else compiled

    return {function: torch.compile(function, fullgraph=True, backend=compile_cuda_graph) for function in functions}


def move_param_group_to_gpu(group: dict[str, Any], optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """Keep the step counts, and a learning rate that is a tensor, on the GPU, where a CUDA graph can read them."""
    if "capturable" not in group:
        return
    group["capturable"] = True
    step_counts = [optimizer.state.get(parameter, {}).get("step") for parameter in group["params"]]
    for tensor in [group["lr"], *step_counts]:
        if isinstance(tensor, torch.Tensor):
            tensor.data = tensor.to(device)  # in place, since the agent may hold the same tensor


def describe_compile_error(error: BaseException) -> str:
    """Return the cause in one line, with what the user can do about it."""
    if type(error).__name__ == "FailOnRecompileLimitHit":
        return "a Python value that the graph depends on keeps changing. Keep it in a tensor."
    cause = getattr(error, "inner_exception", error)  # a failure of the backend wraps its cause
    if re.search(r"No working C\+\+ compiler|Compiler: .* is not found|Python\.h: No such file", str(cause)):
        tools = "g++ and python3-dev on Linux, xcode-select --install on macOS, Visual Studio's C++ tools on Windows"
        return f"install a C++ compiler ({tools})."
    user_frames = [frame for frame in getattr(error, "real_stack", None) or [] if "site-packages" not in frame.filename]
    if user_frames:
        return f"line {user_frames[-1].lineno} cannot be traced into one graph: {user_frames[-1].line}"
    lines = str(cause).splitlines() or [""]
    error_lines = [line for line in lines if "error: " in line]  # from the C++ compiler, such as for a full disk
    return f"{type(cause).__name__}: {(error_lines or lines)[0]}"
