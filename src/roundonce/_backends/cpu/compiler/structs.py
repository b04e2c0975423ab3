"""A kernel's memory: pointers, the structs of `jobs`, and the layouts of scratch memory."""

import functools
import typing
from typing import Any, Generic, TypeVar

from llvmlite import ir

from roundonce._backends.cpu.compiler.bounds import narrowed
from roundonce._backends.cpu.compiler.values import (
    CompileError,
    Struct,
    Value,
    as_word,
    describe,
    in_register,
    is_pointer,
    widen,
)
from roundonce._backends.cpu.compiler.vectors import F64, I64, Vec, builder
from roundonce._backends.cpu.jobs import SCRATCH_BYTES, Address, Axes

Element = TypeVar("Element")


class Pointer(Generic[Element], typing.Protocol):
    """How kernels use a pointer. Adding to one steps by elements."""

    def __getitem__(self, index: int) -> Element: ...
    def __setitem__(self, index: int, value: Element) -> None: ...
    def __add__(self, count: int) -> "Pointer[Element]": ...


Ints = Pointer[int]
Floats = Pointer[float]


class Scratch:
    """The base of layouts for a worker's memory. A field `Annotated[Ints, n]` is an array of n words."""

    capacity = SCRATCH_BYTES  # a layout with more must be launched with as much


def _pointer_type(annotation: Any) -> Any:
    return (F64 if annotation == Floats else I64).as_pointer()


def _pointing_to(annotation: Any, pointer: Any) -> Value:
    if annotation in (Ints, Axes, Floats):
        return Vec(builder().bitcast(pointer, _pointer_type(annotation)))
    return Struct(Vec(pointer), annotation)


def example_of(annotation: Any) -> Value:
    """Return some value of the type that a kernel's parameter is annotated with."""
    if annotation is int:
        return 0
    null = Vec(ir.Constant(_pointer_type(annotation), None))
    return null if annotation in (Ints, Axes, Floats) else Struct(null, annotation)


def _element(pointer: Value, index: Value) -> Any:
    if not is_pointer(pointer):
        raise CompileError(f"expected a pointer, not {describe(pointer)}")
    return builder().gep(pointer.value, [as_word(index)], inbounds=True)


def get_element(pointer: Value, index: Value) -> Vec:
    return Vec(builder().load(_element(pointer, index)))


def set_element(pointer: Value, index: Value, value: Value) -> None:
    element = _element(pointer, index)
    builder().store(in_register(widen(value, float if element.type.pointee == F64 else int)).value, element)


@functools.cache
def _fields(layout: type) -> dict[str, tuple[int, int, Any]]:
    """Return each field's place and size in words, and its annotation."""
    fields = {}
    place = 0
    for name, annotation in layout.__annotations__.items():
        words = 1
        if annotation == Address:
            annotation = int
        elif hasattr(annotation, "__metadata__"):
            annotation, words = typing.get_args(annotation)
            place += -place % 8  # a cache line
        fields[name] = place, words, annotation
        place += words
    if issubclass(layout, Scratch) and place * 8 > layout.capacity:
        raise TypeError(f"{layout.__name__} does not fit a worker's scratch memory")
    return fields


def _field(struct: Value, name: str) -> tuple[Any, Any]:
    """Return a pointer to a field, and its annotation."""
    if not isinstance(struct, Struct) or name not in _fields(struct.layout):
        raise CompileError(f"{describe(struct)} has no field `{name}`")
    place, _, annotation = _fields(struct.layout)[name]
    return _element(struct.words, place), annotation


def _is_read_only(layout: Any, name: str) -> bool:
    """Of a job's fields, kernels set only those that have defaults."""
    return not issubclass(layout, Scratch) and name not in layout._field_defaults


def get_field(struct: Value, name: str) -> Value:
    field, annotation = _field(struct, name)
    if issubclass(struct.layout, Scratch) and annotation is not int:
        _, words, _ = _fields(struct.layout)[name]
        return _pointing_to(annotation, narrowed(field, words, f"{struct.layout.__name__}.{name}"))
    word = builder().load(field)
    if _is_read_only(struct.layout, name):  # so LLVM may keep it in a register
        word.set_metadata("invariant.load", builder().module.add_metadata([]))
    return Vec(word) if annotation is int else _pointing_to(annotation, _element(struct.words, Vec(word)))


def set_field(struct: Value, name: str, value: Value) -> None:
    field, annotation = _field(struct, name)
    if annotation is not int or _is_read_only(struct.layout, name):
        raise CompileError(f"`{name}` of {describe(struct)} is read-only")
    builder().store(as_word(value), field)


def field_address(struct: Any, name: str) -> Any:
    field, _ = _field(struct, name)
    return Vec(field).to("ptrtoint", I64)


def report(job: Any, name: str, value: int) -> None:
    """Set a field of a job, for Python to read afterwards."""
    set_field(job, name, value)


def item(structs: Any, index: int) -> Any:
    """Return one of a tuple of structs."""
    start = _element(structs.words, get_element(structs.words, index))
    return Struct(Vec(start), typing.get_args(structs.layout)[0])
