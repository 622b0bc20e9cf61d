"""The user's own modules, kept apart for each experiment.

They are in `sys.modules` only while their experiment is active, so that two experiments in one
process can each have a `model.py`.
"""

import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from runner.config._origins import is_built_in, is_users_file

_LOCK = threading.RLock()
# The last one is installed.
_ACTIVE: list["UserModules"] = []


class _SourceLoader(SourceFileLoader):
    """Leaves no `__pycache__` in a run folder, and is not fooled by a stale one."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class UserModules:
    """An import finder over `folders`. It does nothing until a dotted name needs it."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self.folders = list(dict.fromkeys(folder.resolve() for folder in folders))
        self._needed = False
        self._finders: dict[str, FileFinder] = {}
        self._roots: set[str] = set()
        self._own: dict[str, ModuleType] = {}
        self._hidden: dict[str, ModuleType] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        with _LOCK:
            _switch_to([*_ACTIVE, self])
        try:
            yield
        finally:
            with _LOCK:
                last = len(_ACTIVE) - 1 - _ACTIVE[::-1].index(self)
                _switch_to(_ACTIVE[:last] + _ACTIVE[last + 1 :])

    @contextmanager
    def importing_from(self, root: str) -> Iterator[None]:
        """Import under the top-level module `root`, while no other thread switches experiments."""
        with _LOCK, self.active():
            if not self._needed and self._find_root(root):
                self._needed = True
                self._install()
            yield

    def file_of(self, root: str) -> str | None:
        """The user's file of this name, even if Python would import another module."""
        spec = self._search(root, self.folders)
        return spec.origin if spec else None

    def names(self) -> list[str]:
        return [path.stem for folder in self.folders for path in folder.glob("*.py")]

    def files(self) -> dict[str, Path]:
        """Each module loaded from the folders, by its path inside its folder."""
        if not self._needed:
            return {}
        # The calling program may have imported some of them first.
        with self.active():
            modules = dict(sys.modules)
        found = {}
        for name, module in sorted(modules.items()):
            file = _file(module)
            if file is None or is_built_in(name):
                continue
            stem = name.replace(".", "/")
            relative = f"{stem}/__init__.py" if file.endswith("__init__.py") else f"{stem}.py"
            if any(Path(file) == folder / relative for folder in self.folders):
                found[relative] = Path(file)
        return found

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is not None:
            return self._search(name, path) if _root(name) in self._roots else None
        spec = self._find_root(name)
        if spec:
            self._roots.add(name)
        return spec

    def _find_root(self, name: str) -> ModuleSpec | None:
        if name in sys.stdlib_module_names or is_built_in(name):
            return None
        spec = self._search(name, self.folders)
        if spec and spec.origin is None:
            # A plain folder, such as `tensorboard/`, never hides a real package.
            others = (finder.find_spec(name, None) for finder in sys.meta_path if finder != self)
            if any(other and other.origin for other in others):
                return None
        return spec

    def _search(self, name: str, folders: Iterable[str | Path]) -> ModuleSpec | None:
        plain_folders: list[str] = []
        for folder in map(str, folders):
            if folder not in self._finders:
                self._finders[folder] = FileFinder(folder, (_SourceLoader, [".py"]))
            spec = self._finders[folder].find_spec(name)
            if spec and spec.loader:
                return spec
            plain_folders += (spec.submodule_search_locations or []) if spec else []
        if not plain_folders:
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = plain_folders
        return spec

    def _install(self) -> None:
        if not self._needed:
            return
        modules = dict(sys.modules)
        rivals = self._roots | {name for name in modules if self._is_rival(name, modules[name])}
        self._hidden = _take_out(rivals)
        sys.modules.update(self._own)
        sys.meta_path.insert(0, self)

    def _uninstall(self) -> None:
        if not self._needed:
            return
        sys.meta_path.remove(self)
        self._own = _take_out(self._roots)
        sys.modules.update(self._hidden)

    def _is_rival(self, name: str, module: ModuleType) -> bool:
        """Whether the calling program has imported another file under one of our names."""
        if "." in name or name.startswith("__") or not is_users_file(file := _file(module)):
            return False
        spec = self._find_root(name)
        return bool(spec and spec.origin and Path(spec.origin) != Path(str(file)).resolve())


def _switch_to(stack: list[UserModules]) -> None:
    if _ACTIVE[-1:] != stack[-1:]:
        if _ACTIVE:
            _ACTIVE[-1]._uninstall()
        if stack:
            stack[-1]._install()
    _ACTIVE[:] = stack


def _take_out(roots: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _root(name) in roots}


def _root(name: str) -> str:
    return name.partition(".")[0]


def _file(module: object) -> str | None:
    # Lazy modules import things when asked for an attribute that they lack.
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None
