"""From a kernel's Python source to an object file. Its helpers go into the same LLVM module."""

import importlib
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
from llvmlite import ir

from roundonce._backends.cpu.compiler import arithmetic, bounds, structs, vectors
from roundonce._backends.cpu.compiler.inlining import inline_early
from roundonce._backends.cpu.compiler.statements import write_body
from roundonce._backends.cpu.compiler.values import (
    CompileError,
    Value,
    describe,
    in_register,
    is_constant,
    registers,
    type_of,
    with_registers,
)

Function = TypeVar("Function", bound=Callable[..., Any])

_helpers: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
_never_inlined: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def helper(function: Function) -> Function:
    """Let kernels call a function. It is compiled for the types of its arguments, not for its annotations."""
    _helpers.add(function)
    return function


def separate_helper(function: Function) -> Function:
    """Make a helper that is never inlined, so that its callers' variables cannot crowd its registers."""
    _never_inlined.add(function)
    return helper(function)


class _Module:
    """The LLVM functions of one kernel."""

    def __init__(self) -> None:
        self.code = ir.Module()
        self._defined: dict[Hashable, tuple[Any, Value]] = {}
        self._unfinished: list[Callable[..., Any]] = []

    def define(self, function: Any, name: str, arguments: dict[str, Value]) -> tuple[Any, Value]:
        """Compile a function for arguments of these types. Return it, and a value of its result's type."""
        if function in self._unfinished:
            raise CompileError("kernels do not support recursion")
        models = tuple(arguments.values())
        signature = ir.FunctionType(ir.VoidType(), [each.type for each in registers(models)])
        defined = ir.Function(self.code, signature, name)
        defined.attributes.add("nounwind")
        if function in _never_inlined:
            defined.attributes.add("noinline")
        parameters = with_registers(models, iter(defined.args).__next__)
        self._unfinished.append(function)
        with vectors.writing(defined) as code:
            result = write_body(function, dict(zip(arguments, parameters, strict=True)), self._call)
            if returned := registers(result):
                packed = ir.LiteralStructType([each.type for each in returned])(ir.Undefined)
                for place, each in enumerate(returned):
                    packed = code.insert_value(packed, each, place)
                signature.return_type = defined.return_value.type = packed.type  # known only now
                code.ret(packed)
            else:
                code.ret_void()
        self._unfinished.pop()
        return defined, result

    def _call(self, function: Any, arguments: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
        if function in _helpers:
            bound = inspect.signature(function).bind(*arguments, **keywords)
            bound.apply_defaults()
            return self._call_helper(function, bound.arguments)
        if function in vectors.traced_functions:
            return function(*map(in_register, arguments), **{k: in_register(v) for k, v in keywords.items()})
        if is_constant(function) and function in arithmetic.FUNCTIONS:
            return arithmetic.FUNCTIONS[function](*arguments, **keywords)
        is_named_tuple = isinstance(function, type) and hasattr(function, "_fields")
        if is_named_tuple or function in (structs.field_address, structs.item, structs.report):
            return function(*arguments, **keywords)
        raise CompileError(f"kernels cannot call {describe(function)}, which is neither a helper nor traced")

    def _call_helper(self, function: Any, arguments: dict[str, Value]) -> Value:
        values = tuple(arguments.values())
        key = function, type_of(values)
        if key not in self._defined:
            self._defined[key] = self.define(
                function, self.code.get_unique_name(function.__name__), arguments
            )
            self._defined[key][0].linkage = "internal"
        (defined, result), code = self._defined[key], vectors.builder()
        packed = code.call(defined, registers(values))
        returned = (code.extract_value(packed, place) for place in range(len(registers(result))))
        return with_registers(result, returned.__next__)


def _write(function: Callable[..., None], entry: str, machine: Any, is_checked: bool) -> Any:
    """Return a function as LLVM code, in which only `entry` is visible. Annotations type its parameters."""
    written = _Module()
    written.code.triple, written.code.data_layout = machine.triple, str(machine.target_data)
    if is_checked:
        bounds.declare_checks(written.code)
    parameters = inspect.signature(function).parameters.values()
    written.define(function, entry, {each.name: structs.example_of(each.annotation) for each in parameters})
    (bounds.check_accesses if is_checked else inline_early)(written.code)
    module = llvm.parse_assembly(str(written.code))
    module.verify()
    return module


def with_checks(function: Callable[..., None], entry: str, machine: Any) -> Any:
    """Optimising this would take longer than the tests that run it."""
    return _write(function, entry, machine, is_checked=True)


def optimise(function: Callable[..., None], entry: str, machine: Any) -> Any:
    module = _write(function, entry, machine, is_checked=False)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_unrolling = False  # the loops that matter are vectors already
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def find_kernel(name: str, variant: tuple[object, ...]) -> Callable[..., None]:
    module_name, _, function_name = name.rpartition(".")
    module = importlib.import_module(f"roundonce._backends.cpu.kernels.{module_name}")
    function = getattr(module, function_name)
    return cast(Callable[..., None], function(*variant) if variant else function)


def optimised_module(name: str, variant: tuple[object, ...], entry: str, machine: Any) -> Any:
    return optimise(find_kernel(name, variant), entry, machine)


def compile_kernel(name: str, variant: tuple[object, ...], entry: str, machine: Any) -> bytes:
    return bytes(machine.emit_object(optimised_module(name, variant, entry, machine)))
