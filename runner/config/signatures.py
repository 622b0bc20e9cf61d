"""What a class or function takes and gives, as far as its signature and annotations tell."""

import inspect
import os
import sys
import types
import typing
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from types import SimpleNamespace
from typing import Annotated, Any, Literal, get_args, get_origin

from runner.arguments import Deferred
from runner.config.names import is_built_in, is_users_file

NONE = type(None)
SCALARS = (bool, int, float, str, NONE)
SEQUENCES = (list, tuple, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)

# In a longer description, lists and tuples are named without their items.
_MAX_DESCRIPTION = 100
_WORDS: dict[Any, str] = {
    bool: "True or False",
    int: "an int",
    float: "a float",
    str: "a string",
    NONE: "None",
    abc.Callable: "a function",
    type: "a class",
    Any: "anything",
}

_Kind = inspect.Parameter
_VARIADIC = (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)
_ANYTHING = inspect.Signature([_Kind("args", _VARIADIC[0]), _Kind("kwargs", _VARIADIC[1])])
NO_DEFAULT = _Kind.empty


@dataclass(frozen=True)
class Parameter:
    """A parameter of a callable. `lenient` marks a library's annotation, which may be wrong."""

    name: str
    annotation: Any = Any
    default: Any = NO_DEFAULT
    required: bool = False
    lenient: bool = False
    built_in: bool = False


@dataclass
class Callee:
    """The class or function that a section calls, with the parameters that its keys can set."""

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
    # The first parameter of a deferred call, such as an optimizer's `params`.
    awaited: str | None = None
    result: Any = Any

    def named(self) -> dict[str, Parameter]:
        """Every parameter that a key can name."""
        named = dict(self.keywords)
        for parameters in self.options.values():
            named |= {name: item for name, item in parameters.items() if name not in named}
        return named

    @property
    def takes_section_name(self) -> bool:
        """Whether the section's name is passed as `name` when the section sets none."""
        if "name" in self.keywords:
            return self.keywords["name"].annotation is str
        return "name" in self.named()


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
    """The function that carries the annotations: for a class, its `__init__` or `__new__`."""
    if not isinstance(function, type):
        return getattr(function, "func", function)
    methods = (getattr(function, name) for name in ("__init__", "__new__"))
    return next((method for method in methods if inspect.isfunction(method)), function)


def _behind_variadic(cls: type) -> tuple[Any, inspect.Signature, bool]:
    """For a constructor of `(*args, **kwargs)`, find an overload or a base that names them.

    Return that method, its signature, and whether its required arguments are surely required.
    """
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
        # An inherited field's annotation is evaluated in the module that defines the field.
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
    """Evaluate a string annotation. One that uses names known only to mypy becomes Any."""
    if annotation is _Kind.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, _namespace(source), {}, include_extras=True)["value"]
    except Exception:
        return Any


def _common_options(cls: Any) -> dict[str, dict[str, Parameter]]:
    options: dict[str, dict[str, Parameter]] = {}
    if not isinstance(cls, type):
        return options
    for base in cls.__mro__:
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


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, with aliases and type variables seen through."""
    if get_origin(annotation) in (typing.Union, types.UnionType):
        return [member for item in get_args(annotation) for member in alternatives(item)]
    if isinstance(annotation, typing.TypeVar):
        return alternatives(annotation.__bound__ or Any)
    if isinstance(annotation, typing.NewType):
        return alternatives(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        return alternatives(annotation.__value__)
    if annotation is object or isinstance(annotation, str | typing.ForwardRef):
        return [Any]
    return [NONE if annotation is None else annotation]


def bare_alternatives(annotation: Any) -> list[Any]:
    """`alternatives`, without `Annotated` around any."""
    members = []
    for member in alternatives(annotation):
        annotated = get_origin(member) is Annotated
        members += bare_alternatives(get_args(member)[0]) if annotated else [member]
    return members


def base_of(annotation: Any) -> Any:
    """`list` for `list[int]`."""
    return get_origin(annotation) or annotation


def is_plain(member: Any) -> bool:
    """Whether the language can write such a value without a section or a dotted name."""
    return base_of(member) in (*SCALARS, *SEQUENCES, *MAPPINGS, Literal)


def takes_text(annotation: Any) -> bool:
    """Whether the annotation names strings, or certain strings, among what it takes."""
    return any(
        member is str or (base_of(member) is Literal and str in map(type, get_args(member)))
        for member in bare_alternatives(annotation)
    )


def takes_only_data(annotation: Any) -> bool:
    """Whether it takes no class, function or other object that a dotted name could stand for."""
    return all(
        is_plain(member)
        or (isinstance(base := base_of(member), type) and issubclass(base, os.PathLike))
        for member in bare_alternatives(annotation)
    )


def may_hold_text(annotation: Any) -> bool:
    return any(
        member in (str, Any)
        or (
            base_of(member) in (*SEQUENCES, *MAPPINGS) and any(map(may_hold_text, get_args(member)))
        )
        for member in bare_alternatives(annotation)
    )


def may_be(given: Any, expected: Any, *, exact: bool = False) -> bool:
    """Whether an object annotated `given` can be an `expected`. In doubt, it can.

    Unless `exact`, the object may be of a subclass of `given`.
    """
    return any(
        _may_be(one, other, exact)
        for one in bare_alternatives(given)
        for other in bare_alternatives(expected)
    )


def deferred_result(annotation: Any) -> Any:
    """The `T` in `Deferred[T]`, or in the base of a subclass."""
    for candidate in (annotation, *getattr(base_of(annotation), "__orig_bases__", ())):
        if get_origin(candidate) is Deferred:
            return get_args(candidate)[0]
    return Any


def _may_be(given: Any, expected: Any, exact: bool) -> bool:
    cls, wanted = base_of(given), base_of(expected)
    if wanted is Literal:
        return any(_may_be(given, type(choice), exact) for choice in get_args(expected))
    if Any in (cls, wanted) or not (isinstance(cls, type) and isinstance(wanted, type)):
        return True
    if wanted is Deferred and issubclass(cls, Deferred):
        return may_be(deferred_result(given), deferred_result(expected))
    if wanted is float and cls is int:
        return True
    try:
        return issubclass(cls, wanted) or (not exact and issubclass(wanted, cls))
    except TypeError:
        # A protocol. Its methods show on the class, and its attributes only once it is built.
        methods = inspect.getmembers(wanted, inspect.isfunction)
        public = [name for name, _ in methods if not name.startswith("_")]
        return not exact or issubclass(cls, dict) or all(hasattr(cls, name) for name in public)


def in_words(annotation: Any) -> str:
    """An annotation in English, such as "an int or None"."""
    words = [word for member in bare_alternatives(annotation) for word in _words(member)]
    if sum(map(len, words)) > _MAX_DESCRIPTION:
        words = [word.partition(" (")[0] for word in words]
    words = list(dict.fromkeys(words))
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def class_in_words(cls: type) -> str:
    """An object of this class in English, such as "a string"."""
    return _WORDS.get(cls) or _with_article(cls.__name__)


def _words(member: Any) -> list[str]:
    base, items = base_of(member), get_args(member)
    if base is Literal:
        return [f'"{item}"' if isinstance(item, str) else str(item) for item in items]
    if base is tuple and items and items[-1] is not ...:
        return [f"a tuple ({'; '.join(map(in_words, items))})"]
    if base in SEQUENCES:
        container = "a tuple" if base is tuple else "a list"
        known = items and items[0] is not Any
        return [f"{container} (each item {in_words(items[0])})" if known else container]
    if base in MAPPINGS:
        return ["a dict"]
    if base is Deferred:
        result = deferred_result(member)
        if getattr(result, "__name__", "") == "Tensor":
            return ["an initializer"]
        any_of_them = "an optimizer, a scheduler or an initializer"
        return [any_of_them if result is Any else in_words(result)]
    if not isinstance(base, type):
        return [_WORDS.get(base) or str(member)]
    description = getattr(base, "kind_description", None)
    return [_with_article(description) if isinstance(description, str) else class_in_words(base)]


def _with_article(noun: str) -> str:
    if noun.startswith(("a ", "an ", "the ")):
        return noun
    return f"{'an' if noun[:1].lower() in 'aeiou' else 'a'} {noun}"
