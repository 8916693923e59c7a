"""Concatenation of Python modules into one self-contained module. `acc3d.bundle` states the rules for their imports."""

import ast
import builtins
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from typing import Any

from acc3d.errors import Acc3DError

ImportNode = ast.Import | ast.ImportFrom


def _list_bound_names(node: ast.stmt) -> list[str]:
    """Return the globals that the top-level statement `node` defines."""
    if isinstance(node, ImportNode):
        return [_get_alias_name(alias) for alias in node.names]
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.If | ast.Try):
        blocks = [node, *getattr(node, "handlers", ())]
        children = [child for block in blocks for child in ast.iter_child_nodes(block) if isinstance(child, ast.stmt)]
        return [name for child in children for name in _list_bound_names(child)]
    targets = getattr(node, "targets", None) or [getattr(node, "target", None) or getattr(node, "name", ast.Pass())]
    name_nodes = (child for target in targets for child in ast.walk(target) if isinstance(child, ast.Name))
    return [child.id for child in name_nodes if isinstance(child.ctx, ast.Store)]


def _get_alias_name(alias: ast.alias) -> str:
    return (alias.asname or alias.name).partition(".")[0]


def _find_unbundled_statements(node: ast.AST) -> Iterator[ast.stmt]:
    """Yield the `@loader_only` functions, and the blocks that do not run on import."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            is_unbundled = any(ast.unparse(decorator).endswith("loader_only") for decorator in child.decorator_list)
        else:
            test = ast.unparse(child.test) if isinstance(child, ast.If) and not child.orelse else ""
            is_unbundled = test.endswith("TYPE_CHECKING") or test == "__name__ == '__main__'"
        if is_unbundled and isinstance(child, ast.stmt):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _find_unbundled_statements(child)


def _get_first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


class _ModuleSource:
    """A module's top-level statements, and which of them the bundle needs."""

    def __init__(self, name: str) -> None:
        self.name, self.module = name, sys.modules[name]
        try:
            self.lines = inspect.getsource(self.module).split("\n")
        except (OSError, TypeError):
            raise Acc3DError(f"cannot export {name}: it has no source file. Define the class in a .py file") from None
        tree = ast.parse("\n".join(self.lines))
        unbundled_statements = list(_find_unbundled_statements(tree))
        self.loader_names = {node.name for node in unbundled_statements if node in tree.body and hasattr(node, "name")}
        for node in reversed(unbundled_statements):
            placeholder = [" " * node.col_offset + "pass"] if node.col_offset else []
            self.lines[_get_first_line(node) - 1 : node.end_lineno] = placeholder
        self.statements = (ast.parse("\n".join(self.lines)) if unbundled_statements else tree).body
        self.bindings: dict[str, list[ast.stmt]] = {}
        for node in self.statements:
            for bound_name in _list_bound_names(node):
                self.bindings.setdefault(bound_name, []).append(node)
        self.used_names: set[str] = set()
        self.retained_statements: set[ast.stmt] = set()

    def get_text(self, index: int) -> str:
        """Return the source of statement `index`, with the blank lines and comments before it."""
        node = self.statements[index]
        is_followed_inline = any(other.col_offset for other in self.statements[index + 1 : index + 2])
        if node.col_offset or is_followed_inline:  # statements that are separated by semicolons
            return ast.unparse(node)
        return "\n".join(self.lines[self.statements[index - 1].end_lineno if index else 0 : node.end_lineno])


class _SourceBundler:
    """Concatenates modules in dependency order. Of acc3d's modules it keeps only the definitions that are used."""

    def __init__(self, classes: Iterable[type]) -> None:
        self.inlined_packages = {"acc3d", *(cls.__module__.partition(".")[0] for cls in classes)}
        self.modules: dict[str, _ModuleSource] = {}
        self.emitted_modules: set[str] = set()
        self.definitions: dict[str, tuple[Any, str, str]] = {}  # global name -> (its value, statement and module)
        self.future_imports: set[str] = set()
        self.sources: list[str] = []
        for cls in classes:
            if cls.__qualname__ != cls.__name__:
                raise Acc3DError(f"cannot export {cls.__qualname__}: define the class at the top level of its module")
            self._require_name(self._load_module(cls.__module__), cls.__name__)
        for cls in classes:
            self._emit_module(self.modules[cls.__module__])

    def _load_module(self, module_name: str) -> _ModuleSource:
        if module_name not in self.modules:
            module = self.modules[module_name] = _ModuleSource(module_name)
            is_pruned = module_name.partition(".")[0] == "acc3d"
            for node in module.statements:
                names = _list_bound_names(node)
                if not (isinstance(node, ImportNode) or names == ["__all__"] or (is_pruned and names)):
                    self._retain_statement(module, node)
        return self.modules[module_name]

    def _retain_statement(self, module: _ModuleSource, statement: ast.stmt) -> None:
        if statement in module.retained_statements:
            return
        module.retained_statements.add(statement)
        for name in _list_bound_names(statement):
            self._require_name(module, name)
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                self._require_name(module, node.id)
            elif isinstance(node, ImportNode) and self._is_inlined(node):
                raise self._create_import_error(node, module)

    def _require_name(self, module: _ModuleSource, name: str) -> None:
        if name in module.used_names:
            return
        if name in module.loader_names:
            raise Acc3DError(f"cannot export {module.name}: {name} is @loader_only, but bundled code uses it")
        module.used_names.add(name)
        for node in module.bindings.get(name, ()):
            if not isinstance(node, ImportNode):
                self._retain_statement(module, node)
            elif self._is_inlined(node):
                alias = next(alias for alias in node.names if _get_alias_name(alias) == name)
                self._require_name(self._resolve_import(module, node, alias), alias.name)

    def _is_inlined(self, node: ImportNode) -> bool:
        if isinstance(node, ast.ImportFrom):
            return node.level > 0 or str(node.module).partition(".")[0] in self.inlined_packages
        return any(alias.name.partition(".")[0] in self.inlined_packages for alias in node.names)

    def _resolve_import(self, module: _ModuleSource, node: ImportNode, alias: ast.alias) -> _ModuleSource:
        """Return the module that defines `alias`. A package's re-export of a class or a function is skipped."""
        if isinstance(node, ast.Import) or alias.name == "*":
            raise self._create_import_error(node, module)
        source_name = resolve_name("." * node.level + (node.module or ""), module.module.__package__)
        value = getattr(sys.modules[source_name], alias.name)
        is_definition = (inspect.isclass(value) or inspect.isfunction(value)) and value.__name__ == alias.name
        if is_definition and value.__module__.partition(".")[0] in self.inlined_packages:
            return self._load_module(value.__module__)
        if inspect.ismodule(value) and value.__name__.partition(".")[0] in self.inlined_packages:
            raise self._create_import_error(node, module)
        return self._load_module(source_name)

    def _emit_module(self, module: _ModuleSource) -> None:
        if module.name in self.emitted_modules:
            return
        self.emitted_modules.add(module.name)
        texts = []
        for index, node in enumerate(module.statements):
            if isinstance(node, ImportNode):
                texts += self._rewrite_import(module, node)
            elif node in module.retained_statements:
                texts.append(module.get_text(index))
        self._register_globals(module)
        self.sources.append("\n".join(texts) + "\n")

    def _rewrite_import(self, module: _ModuleSource, node: ImportNode) -> list[str]:
        """Emit the modules that `node` imports from, and return the lines that replace it."""
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            self.future_imports.add(ast.unparse(node))
            return []
        node.names = [alias for alias in node.names if alias.name == "*" or _get_alias_name(alias) in module.used_names]
        if not self._is_inlined(node):
            return [ast.unparse(node)] if node.names else []
        for alias in node.names:
            self._emit_module(self._resolve_import(module, node, alias))
        return [f"{alias.asname} = {alias.name}" for alias in node.names if alias.asname]

    def _register_globals(self, module: _ModuleSource) -> None:
        """Raise if `module` and an earlier one use one global or built-in name for different values."""
        for name in sorted(module.used_names):
            if name in module.bindings:
                node = module.bindings[name][-1]
                value, statement = vars(module.module).get(name), "" if isinstance(node, ImportNode) else ast.dump(node)
            elif name in vars(builtins):
                value, statement = vars(builtins)[name], ""
            else:
                continue
            first_value, first_statement, owner = self.definitions.setdefault(name, (value, statement, module.name))
            if value is first_value or (statement and statement == first_statement):
                continue
            raise Acc3DError(
                f"cannot export {module.name}: the name {name} has another meaning in {owner}, and an export "
                "has one namespace for both modules. Rename it"
            )

    @staticmethod
    def _create_import_error(node: ast.AST, module: _ModuleSource) -> Acc3DError:
        return Acc3DError(
            f"cannot export {module.name}: write `{ast.unparse(node)}` as `from package.module import name` at module "
            "level, or mark the function that needs it with @loader_only"
        )


@cache
def build_standalone_source(*classes: type) -> str:
    """Return one module that defines `classes`, and imports nothing from acc3d or from their own packages."""
    bundler = _SourceBundler(classes)
    return "\n\n".join([*sorted(bundler.future_imports), *bundler.sources])
