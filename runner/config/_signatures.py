"""What a class or function takes and gives, as far as its signature tells."""

import inspect
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from types import SimpleNamespace
from typing import Any

from runner.config._origins import is_built_in, is_users_file

_Kind = inspect.Parameter
_VARIADIC = (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)
_ANYTHING = inspect.Signature([_Kind("args", _VARIADIC[0]), _Kind("kwargs", _VARIADIC[1])])
NO_DEFAULT = _Kind.empty


@dataclass(frozen=True)
class Parameter:
    """`lenient` marks a third party's annotation, which may be wrong."""

    name: str
    annotation: Any = Any
    default: Any = NO_DEFAULT
    required: bool = False
    lenient: bool = False
    built_in: bool = False


@dataclass
class Callee:
    """A callable, as a section sees it."""

    function: Callable[..., Any]
    title: str
    keywords: dict[str, Parameter] = field(default_factory=dict)
    other_keywords: Parameter | None = None
    # What `args=[...]` fills. It is offered only where keywords are not enough.
    takes_args: bool = False
    positional: list[Parameter] = field(default_factory=list)
    other_positional: Parameter | None = None
    # The keyword arguments of each `@common_options` method, by the method's name.
    options: dict[str, dict[str, Parameter]] = field(default_factory=dict)
    # The first parameter, if the call is deferred until that is known.
    awaited: str | None = None
    result: Any = Any

    def named(self) -> dict[str, Parameter]:
        """Every parameter that a key can name."""
        named = dict(self.keywords)
        for parameters in self.options.values():
            named |= {name: item for name, item in parameters.items() if name not in named}
        return named


def inspect_callee(function: Callable[..., Any]) -> Callee:
    """Read a callable's signature. Call it while the user's modules are importable."""
    callee = Callee(function, getattr(function, "__name__", type(function).__name__))
    source, signature = _constructor(function), _signature(function)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    callee.takes_args = _Kind.VAR_POSITIONAL in kinds or _Kind.POSITIONAL_ONLY in kinds
    certain = True
    if isinstance(function, type) and _says_nothing(signature):
        source, signature, certain = _behind_variadic(function)
    declared = list(signature.parameters.values())
    if declared and is_deferred(function):
        callee.takes_args = False
        callee.awaited = declared[0].name
        declared = declared if declared[0].kind in _VARIADIC else declared[1:]
    for item in declared:
        parameter = _parameter(item, source, function, certain)
        if item.kind is _Kind.VAR_KEYWORD:
            callee.other_keywords = parameter
        elif item.kind is _Kind.VAR_POSITIONAL:
            callee.other_positional = parameter
        else:
            if item.kind is not _Kind.KEYWORD_ONLY:
                callee.positional.append(parameter)
            if item.kind is not _Kind.POSITIONAL_ONLY:
                callee.keywords[item.name] = parameter
    callee.result = result_of(function)
    if callee.awaited is None:
        callee.options = _common_options(typing.get_origin(callee.result) or callee.result)
    return callee


def is_deferred(function: object) -> bool:
    """Whether this is an optimizer, a scheduler or an initializer."""
    if isinstance(function, type):
        bases = [("torch.optim", "Optimizer"), ("torch.optim.lr_scheduler", "LRScheduler")]
        return any(issubclass(function, _if_loaded(*base) or ()) for base in bases)
    if not inspect.isroutine(function):
        return False
    return next(iter(_signature(function).parameters), None) == "tensor"


def result_of(function: Callable[..., Any]) -> Any:
    """The annotation of what a call gives."""
    if isinstance(function, type):
        return function
    if is_deferred(function):
        return _if_loaded("torch", "Tensor") or Any
    if _is_third_party(function):
        return Any
    annotation = _evaluate(_signature(function).return_annotation, function)
    owner = getattr(function, "__self__", None)
    return owner if annotation is typing.Self and isinstance(owner, type) else annotation


def _if_loaded(module: str, name: str) -> Any:
    # Nothing can be of a torch type before somebody has imported torch.
    return getattr(sys.modules.get(module), name, None)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return _ANYTHING


def _method_signature(method: Any) -> inspect.Signature:
    signature = _signature(method)
    declared = list(signature.parameters.values())
    has_self = bool(declared) and declared[0].kind not in _VARIADIC
    return signature.replace(parameters=declared[has_self:])


def _says_nothing(signature: inspect.Signature) -> bool:
    return [item.kind for item in signature.parameters.values()] == list(_VARIADIC)


def _constructor(function: Any) -> Any:
    """The function whose text holds the annotations."""
    if not isinstance(function, type):
        return getattr(function, "func", function)
    methods = (getattr(function, name) for name in ("__init__", "__new__"))
    return next((method for method in methods if inspect.isfunction(method)), function)


def _behind_variadic(cls: type) -> tuple[Any, inspect.Signature, bool]:
    """What a `(*args, **kwargs)` constructor passes them on to, and whether that is certain."""
    methods = [vars(base).get("__init__") for base in cls.__mro__]
    for position, method in enumerate(filter(inspect.isfunction, methods)):
        forms = [_method_signature(form) for form in [*typing.get_overloads(method), method]]
        forms = [form for form in forms if not _says_nothing(form)]
        if len(forms) == 1:
            # A subclass may supply some of its base's arguments itself.
            return method, forms[0], position == 0
        if forms:
            break
    return cls, _ANYTHING, False


def _parameter(item: inspect.Parameter, source: Any, owner: Any, certain: bool) -> Parameter:
    if isinstance(owner, type) and is_dataclass(owner) and isinstance(item.annotation, str):
        # An inherited field is written in the terms of its own module.
        bases = (base for base in owner.__mro__ if item.name in inspect.get_annotations(base))
        source = next(bases, source)
    return Parameter(
        item.name,
        _evaluate(item.annotation, source),
        item.default,
        required=certain and item.default is NO_DEFAULT and item.kind not in _VARIADIC,
        lenient=_is_third_party(source),
        built_in=is_built_in(getattr(source, "__module__", None)),
    )


def _namespace(source: Any) -> dict[str, Any]:
    source = inspect.unwrap(source)
    module = sys.modules.get(getattr(source, "__module__", None) or "")
    return getattr(source, "__globals__", None) or getattr(module, "__dict__", {})


def _is_third_party(source: Any) -> bool:
    module = getattr(source, "__module__", None)
    if is_built_in(module) or module == "__main__":
        return False
    return not is_users_file(_namespace(source).get("__file__"))


def _evaluate(annotation: Any, source: Any) -> Any:
    """An annotation without strings in it, or Any if it names what exists only for mypy."""
    if annotation is _Kind.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, _namespace(source), {}, include_extras=True)["value"]
    except Exception:
        return Any


def _common_options(cls: Any) -> dict[str, dict[str, Parameter]]:
    options: dict[str, dict[str, Parameter]] = {}
    for base in cls.__mro__ if isinstance(cls, type) else ():
        for name, method in vars(base).items():
            if inspect.isfunction(method) and hasattr(method, "takes_common_options"):
                declared = _method_signature(method).parameters.values()
                parameters = {
                    item.name: _parameter(item, method, None, True)
                    for item in declared
                    if item.kind not in _VARIADIC
                }
                options[name] = parameters | options.get(name, {})
    return options
