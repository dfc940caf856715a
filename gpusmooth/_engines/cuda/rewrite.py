"""Rewrites of the transpiler's output that shorten its compilation."""

import re

MAX_TUPLE_LENGTH = 16


def _declare_tuple(length: int) -> str:
    def join_items(template: str, separator: str = ", ") -> str:
        return separator.join(template.format(index) for index in range(length))

    return (
        f"#define GET_{length - 1}(...) (__VA_ARGS__).f{length - 1}\n"
        f"template <{join_items('class T{}')}> struct Tuple<{join_items('T{}')}> {{"
        f" {join_items('T{0} f{0};', ' ')} template <{join_items('class U{}')}> __device__"
        f" operator Tuple<{join_items('U{}')}>() const {{"
        f" return {{{join_items('(U{0})f{0}')}}}; }} }};"
    )


def replace_standard_library(code: str) -> str:
    """Replace the standard tuples with plain structs, and declare what else CUPY_JIT_MODE adds.

    That mode includes the C++ standard library, whose headers take 2 s to compile in each module.
    """
    code = re.sub(r"STD::get<(\d+)>\((\w+)\.get_shape\(\)\)", r"\2.shape()[\1]", code)
    code = re.sub(r"STD::(tuple|pair)<", "Tuple<", code)
    code = re.sub(r"STD::make_(tuple|pair)\(", "make_plain_tuple(", code)
    declarations = [
        "template <class... T> struct Tuple;",
        *map(_declare_tuple, range(1, MAX_TUPLE_LENGTH + 1)),
        "template <class... T> __device__ Tuple<T...> make_plain_tuple(T... t) { return {t...}; }",
        "template <class T, bool C> __device__ CArray<T, 1, C> slice_row(CArray<T, 2, C> a, int i)"
        " { const int index[] = {i, 0}; return {&a[index], a.shape() + 1, a.strides() + 1}; }",
    ]
    return "\n".join([*declarations, re.sub(r"STD::get<(\d+)>\(", r"GET_\1(", code)])


def disable_loop_unrolling(code: str) -> str:
    """Keep each loop of run-time length rolled, unless it has a pragma. No step may be negative."""
    code = code.replace("__step >= 0 ? __it < __stop : __it > __stop", "__it < __stop")
    loop_pattern = r"^( *#pragma unroll.*\n)?( *(?:while \(|for \((?!.*__stop = \d+,)))"
    return re.sub(loop_pattern, lambda m: (m[1] or "#pragma unroll 1\n") + m[2], code, flags=re.M)
