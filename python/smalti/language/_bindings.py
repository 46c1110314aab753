"""`T.Let(variable, value, body)`: a name inside one expression.

Python evaluates the body first, while the variable has no value yet. A call of an imported function
in there is a statement, so it waits, behind a variable of its own, until the outermost T.Let is
complete.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from smalti import _core
from smalti._errors import refusal
from smalti.language._trace import builder, current, current_or_none
from smalti.language._values import Value, cast, node_of, read_now, size_variable
from smalti.language._values import dtype as dtype_of

Operands = Sequence[_core.Expr]


def free_variable(name: str, dtype: Any) -> Value:
    """Inside a kernel, a variable for T.Let to bind. Outside, a dynamic size."""
    trace = current_or_none()
    if trace is None or not trace.builder.in_kernel:
        return size_variable(name, dtype)
    variable = _core.variable(name, dtype_of(dtype))
    trace.pending[variable.fingerprint] = None
    return Value(variable)


def _pending_in(nodes: Operands) -> list[_core.Expr]:
    pending = current().pending
    found: list[_core.Expr] = []

    def collect(variable: _core.Expr) -> None:
        if variable.fingerprint in pending:
            found.append(variable)

    for node in nodes if pending else ():
        node.given(collect)
    return found


def _is_open(nodes: Operands) -> bool:
    """Whether they need a variable that no T.Let has bound."""
    pending, left, seen = current().pending, _pending_in(nodes), set()
    while left:
        key = left.pop().fingerprint
        if (definition := pending[key]) is None:
            return True
        if key not in seen:
            seen.add(key)
            left += _pending_in(definition[1])
    return False


def _closed(node: _core.Expr, made: dict[int, _core.Expr]) -> _core.Expr:
    """Adds the statements that `node` waits for, each once."""
    for variable in _pending_in([node]):
        definition = current().pending[variable.fingerprint]
        if definition is not None and variable.fingerprint not in made:
            make, operands = definition
            made[variable.fingerprint] = make([_closed(each, made) for each in operands])
    return node.given(lambda variable: made.get(variable.fingerprint))


def when_bound(make: Callable[[Operands], _core.Expr], operands: Operands, dtype: str) -> Value:
    """`make(operands)`, which adds a statement: now, or once the operands have values."""
    if not _is_open(operands):
        return Value(make([_closed(each, {}) for each in operands]))
    result = _core.variable("result", dtype)
    current().pending[result.fingerprint] = make, operands
    return Value(result)


def Let(var: Any, value: Any, body: Any) -> Value:
    """`body`, in which `var` stands for `value`, evaluated once."""
    variable, pending = node_of(var), current().pending
    if variable.op != "variable" or variable.fingerprint not in pending:
        raise refusal(f"T.Let cannot bind {var}", "Make a variable with tirx.Var(name, dtype).")
    bound = [cast(value, variable.dtype)._node]
    pending[variable.fingerprint] = lambda given: builder().let(variable.name, given[0]), bound
    node = node_of(body)
    return Value(node) if _is_open([node]) else read_now(_closed(node, {}))
