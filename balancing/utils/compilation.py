"""Run the same functions interpreted on small problems and compiled by numba on large ones."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

type _Function = Callable[..., object]

_MAX_UNCOUNTED_PAIRS, _BREAK_EVEN_PAIRS = 10_000, 150_000

_interpreted_pair_count = 0
_jitable_functions: list[_Function] = []
_compiled_functions: dict[_Function, _Function] = {}


def mark_jitable[F: _Function](function: F) -> F:
    """Allow compiled code to call `function`, which must not allocate or return arrays."""
    _jitable_functions.append(function)
    return function


def iterate_entries(count: int) -> Iterable[Any]:
    """Return indices that cover a vector: one slice if interpreted, and each integer if compiled.

    An elementwise loop over them is vectorized by NumPy, and fused by numba.
    """
    return [slice(count)]


def compile_if_large(pair_count: int, *functions: _Function) -> None:
    """Compile the jitable `functions` if that is faster for the work of `pair_count` pairs.

    Loading numba takes about as long as interpreting `_BREAK_EVEN_PAIRS` source-target pairs. A
    smaller problem loads it once the process has interpreted that many, unless it has at most
    `_MAX_UNCOUNTED_PAIRS`.
    """
    global _interpreted_pair_count
    if pair_count > _MAX_UNCOUNTED_PAIRS:
        _interpreted_pair_count += pair_count
        for function in functions:
            if _interpreted_pair_count > _BREAK_EVEN_PAIRS and function not in _compiled_functions:
                _compiled_functions[function] = _compile_jitable(function)


def get_implementation[F: _Function](function: F) -> F:
    """Return the compiled `function` if `compile_if_large` has made it, and else `function`."""
    return cast(F, _compiled_functions.get(function, function))


def compile_function[F: _Function](function: F) -> F:
    """Compile `function` on its first call, using numba's disk cache if that is available."""
    import numba

    jit = partial(numba.njit, function, nogil=True, error_model="numpy")
    _register_overloads()
    dispatcher = uncached_dispatcher = jit()
    with contextlib.suppress(RuntimeError):  # numba found no writable cache directory
        dispatcher = jit(cache=True)

    def call_dispatcher(*arguments: object) -> object:
        nonlocal dispatcher
        try:
            return dispatcher(*arguments)
        except OSError:  # a cache file could not be read or written, so `function` has not run
            dispatcher = uncached_dispatcher
            return dispatcher(*arguments)

    return cast(F, call_dispatcher)


def _compile_jitable(function: _Function) -> _Function:
    """Compile `function` with its callees.

    numba checks only the entry point's own file for changes, but names its cache files after the
    qualified name. A hash in that name invalidates the cache when any callee changes.
    """
    for callee in _jitable_functions:
        _register_jitable(callee)

    def call_function(*arguments: object) -> object:
        return function(*arguments)

    source_hash = _hash_sources(function)
    call_function.__qualname__ = f"{function.__module__}.{function.__name__}.{source_hash}"
    return compile_function(call_function)


@cache
def _register_overloads() -> None:
    from numba.extending import overload

    # numba requires equal signatures, including the annotations.
    def implement_iteration(count):  # type: ignore[no-untyped-def]
        return lambda count: range(count)

    overload(iterate_entries, inline="always")(implement_iteration)


@cache
def _register_jitable(function: _Function) -> None:
    """Register `function` once, without reference counting, which would dominate short loops."""
    from numba.extending import register_jitable

    register_jitable(_nrt=False, error_model="numpy", forceinline=True)(function)


def _hash_sources(function: _Function) -> str:
    """Hash every module in the directories of `function` and its callees, for constants too."""
    functions = [function]
    for caller in functions:
        names = [caller.__globals__.get(name) for name in caller.__code__.co_names]
        callees = (x for x in _jitable_functions if any(x is name for name in names))
        functions += [callee for callee in callees if callee not in functions]
    directories = {Path(function.__code__.co_filename).parent for function in functions}
    paths = sorted(path for directory in directories for path in directory.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
