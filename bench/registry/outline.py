"""A Python file's top-level statements, and which of them one function depends on."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

_REGISTERING = {"method", "task", "metric"}
_IMPORTING = {"import_module", "__import__"}
_RUNNING_FILES = {"spec_from_file_location", "SourceFileLoader", "run_path", "run_module"}
_READING_ANY_NAME = {"globals", "eval", "exec", "sys.modules"}


@dataclass(frozen=True, eq=False)
class Statement:
    """One top-level statement, or one name of a top-level import.

    defines: the names that it binds, if that is all that it does. Otherwise it always matters.
    mentions: the names that it uses.
    imports: the modules that it may import, at any depth. A relative one keeps its dots.
    imports_any: it loads code whose name is known only when it runs.
    """

    text: bytes
    lines: range = range(0)
    defines: frozenset[str] = frozenset()
    mentions: frozenset[str] = frozenset()
    imports: tuple[str, ...] = ()
    imports_any: bool = False


@lru_cache(maxsize=4096)
def statements(content: bytes) -> tuple[Statement, ...]:
    try:
        body = ast.parse(content).body
    except (SyntaxError, ValueError):  # importing it will say why, if anything does import it
        return (Statement(content),)
    lines = content.splitlines()
    found: list[Statement] = []
    for node in body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            found += _one_for_each_name(node)
        elif not _is_for_readers(node):
            found.append(_statement(node, lines))
    # An import whose name is never used is there for what it does on the way.
    used = {name for statement in found for name in statement.mentions}
    return tuple(
        s if s.lines or s.defines & used else replace(s, defines=frozenset()) for s in found
    )


def needed(content: bytes, lines: Iterable[int]) -> tuple[Statement, ...]:
    """The statements that can affect the functions which start on `lines`.

    In a file with `A = 1`, `B = 2` and functions `f` and `g` that return them, `f` needs `A = 1`
    and itself. So an edit to one method leaves the others in its file what they were.
    """
    every = statements(content)
    starts = set(lines)
    kept = {s for s in every if not s.defines or any(line in s.lines for line in starts)}
    while True:
        names = {name for statement in kept for name in statement.mentions}
        if names & _READING_ANY_NAME:
            return every
        more = {s for s in every if s.defines & names} - kept
        if not more:
            return tuple(s for s in every if s in kept)
        kept |= more


def imported(module: str, names: Iterable[str]) -> tuple[str, ...]:
    """What `from module import names` may import, since each name may be a module too."""
    prefix = module if module.endswith(".") else f"{module}."
    return (module, *(prefix + name for name in names if name != "*"))


def _one_for_each_name(node: ast.Import | ast.ImportFrom) -> Iterator[Statement]:
    for alias in node.names:
        modules = _imports_of(node, [alias.name])
        name = alias.asname or alias.name.partition(".")[0]
        yield Statement(f"{modules} as {name}".encode(), defines=frozenset([name]), imports=modules)


def _imports_of(node: ast.Import | ast.ImportFrom, names: list[str]) -> tuple[str, ...]:
    if isinstance(node, ast.Import):
        return tuple(names)
    return imported("." * node.level + (node.module or ""), names)


def _is_for_readers(node: ast.stmt) -> bool:
    """A docstring, or imports for a type checker."""
    if isinstance(node, ast.If):
        return _last_name(node.test) == "TYPE_CHECKING" and not node.orelse
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _statement(top: ast.stmt, lines: list[bytes]) -> Statement:
    first = min(part.lineno for part in [top, *getattr(top, "decorator_list", ())])
    last = top.end_lineno or first
    mentions: set[str] = set()
    imports: list[str] = []
    imports_any = False
    for node in ast.walk(top):
        if isinstance(node, ast.Name):
            mentions.add(node.id)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            mentions.add(node.value.partition("[")[0])  # it may be the spec of another method
        elif isinstance(node, ast.Import | ast.ImportFrom):
            imports += _imports_of(node, [alias.name for alias in node.names])
        elif isinstance(node, ast.Call):
            called, literal = _last_name(node.func), _first_text(node)
            if called in _IMPORTING and literal:
                imports.append(literal)
            elif called in _IMPORTING | _RUNNING_FILES or called == "exec":
                imports_any = True
    text = b"\n".join(lines[first - 1 : last])
    if b"sys.path" in text and imports:  # where these lead shows only once the path has changed
        imports_any = True
    if b"sys.modules" in text:
        mentions.add("sys.modules")
    defines = frozenset(_defined(top))
    span = range(first, last + 1)
    return Statement(text, span, defines, frozenset(mentions), tuple(imports), imports_any)


def _defined(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef):
        calls = [call for call in node.decorator_list if isinstance(call, ast.Call)]
        registered = [_first_text(call) for call in calls if _last_name(call.func) in _REGISTERING]
        # Any other decorator may put the function in a table.
        return [node.name, *registered] if registered or not node.decorator_list else []
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = [target.id for target in targets if isinstance(target, ast.Name)]
        has_call = any(isinstance(part, ast.Call) for part in ast.walk(node))
        return names if len(names) == len(targets) and not has_call else []
    if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
        return [] if node.orelse else ["__main__"]
    return []


def _last_name(node: ast.expr) -> str:
    """`c` for both `c` and `a.b.c`."""
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _first_text(call: ast.Call) -> str:
    first = call.args[0] if call.args else None
    return first.value if isinstance(first, ast.Constant) and isinstance(first.value, str) else ""
