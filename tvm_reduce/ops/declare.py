"""How statistics and ops are declared. Annotations say how each argument is laid out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Annotated, Any, NamedTuple

from ..dtypes import FLOATS, INTEGERS, ITEMSIZE
from ..expr.program import Role
from ..expr.values import Value


class Argument(NamedTuple):
    role: Role
    dtype: str | None = None  # None follows x
    lowest: float = -math.inf
    is_optional: bool = False  # only those variants of an op have it that are `given` its name
    broadcasts: bool = False  # against x, by NumPy's rule


class Group(NamedTuple):
    """An argument that `make` builds from its own arguments, which are the op's too."""

    make: Callable[..., Any]


Element = Annotated[Value, Argument(Role.ELEMENT)]
PerOutput = Annotated[Value, Argument(Role.OUTPUT)]
IndexPerOutput = Annotated[Value, Argument(Role.OUTPUT, "int64")]
Parameter = Annotated[Value, Argument(Role.PARAMETER)]
Scalar = Annotated[Value, Argument(Role.SCALAR, "float64")]
NotNegative = Annotated[Value, Argument(Role.SCALAR, "float64", 0)]
Integer = Annotated[Value, Argument(Role.SCALAR, "int64")]
WIDENED, UNROUNDED = "widened", "unrounded"
WORK_DTYPES = {WIDENED: "float64", UNROUNDED: "float32"}
"""The words for variants that read x as it is, but work and give their results in a wider type."""


class Form(IntEnum):
    """What a call's axis argument means."""

    ALONG = 0  # These axes are reduced, and parameters have them.
    CLASSES = 1  # The same, for exactly one axis.
    CHANNELS = 2  # All others are reduced, and parameters have this one.
    GROUPS = 3  # The same within groups of channels, and axis 0 is not reduced either.


def annotated(function: Callable[..., Any]) -> dict[str, Argument | Group]:
    hints = function.__annotations__.items()
    return {name: hint.__metadata__[0] for name, hint in hints if hasattr(hint, "__metadata__")}


def arguments(function: Callable[..., Any]) -> dict[str, Argument]:
    """With those of its groups."""
    found: dict[str, Argument] = {}
    for name, each in annotated(function).items():
        found |= arguments(each.make) if isinstance(each, Group) else {name: each}
    return found


def number(value: Any, name: str, lowest: float = -math.inf) -> float:
    if type(value) is float and value >= lowest:
        return value
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        if type(value) not in (int, float) and getattr(value, "requires_grad", False):
            raise RuntimeError(f"{name} needs a gradient, but is read as a plain number; detach it")
        converted = float(value)
    except TypeError:
        raise TypeError(f"{name} must be a real number, not {value!r}") from None
    if converted != converted:  # `math.isnan` would stop torch.compile on a symbolic number.
        raise ValueError(f"{name} must not be NaN")
    if converted < lowest:
        raise ValueError(f"{name} must not be below {lowest}, but is {converted}")
    return converted


class Statistic(NamedTuple):
    """`of` reduces elements to a state, a named tuple; `merge` reduces states to a state."""

    name: str
    of: Callable[..., Any]
    merge: Callable[..., Any]
    family: str


class When(NamedTuple):
    """The values of a public function's argument for which it runs an op."""

    argument: str
    low: float
    high: float
    word: str = ""  # by which callers know the value


class Gradient(NamedTuple):
    """`of_inputs` takes a `Backward` and each result's gradient.

    It is composed of differentiable steps, in at least float32. Where no second derivative is
    needed, `fused` gets the same arguments first; it gives None for a call that it does not serve.
    Whatever `saves` picks from the inputs and results may no longer be changed in place.
    """

    of_inputs: Callable[..., Sequence[Any]]
    saves: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
    uses: tuple[str, ...] = ()  # the ops among its steps, for building ahead of time
    fused: Callable[..., Sequence[Any] | None] | None = None
    kernels: tuple[str, ...] = ()  # the ops that `fused` runs


@dataclass(eq=False, repr=False)
class Op:
    """All that the library knows of an op."""

    name: str
    """Workload files and exported PyTorch programs store it."""
    statistic: Statistic | None
    finish: Callable[..., Any]
    """Turns the statistic's state into results: per output, per element, or both."""
    family: str
    """Ops of one family cost alike, and share tuned decisions."""
    serves: tuple[str, ...]
    """The public functions that run it, `when` the first op that matches is this one."""
    when: When | None = None
    form: Form = Form.ALONG
    across: bool = False
    """Whether outputs and parameters change places, as they do in the parameters' gradients."""
    dtypes: tuple[str, ...] = FLOATS + INTEGERS
    on_integers: Op | None = None
    """Runs in its place on integers and bool."""
    is_rare: bool = False
    """Whether it is used so seldom that it gets only the kernels that it cannot do without."""
    wide: bool = False
    """Whether per-output results stay float32 for half input."""
    defaults: Mapping[str, float] = field(default_factory=dict)
    """What stands in for an array that is left out."""
    updates: tuple[str, ...] = ()
    """The inputs that the last results replace."""
    empty: tuple[float, ...] | None = None
    """Its results over no elements. Without them a reduction raises, and a map gives zeros."""
    empty_if_negative: tuple[float, ...] | None = None
    """Those results where its first scalar is negative."""
    fewest: int = 1
    """The fewest elements per output that make sense."""
    guard: Op | None = None
    """Counts the class indices that are out of range, before anything is written."""
    totals: tuple[Op, Op] | None = None
    """The outputs of the first op are not results: the second reduces them to one number."""
    rider: tuple[Op, Op] | None = None
    """It runs as the first op, with the second on each piece that is still in cache.

    The second reduces `across`, and its results follow those of the first.
    """
    gradient: Gradient | None = None
    saving: Op | None = None
    """Runs in its place where a gradient is needed. Its further results are saved for that."""
    saved_results: int = 0
    formerly: str = ""
    """Another name under which programs have stored it."""
    refusal: str = ""
    """The message of the ValueError that Python raises if a result is -1."""
    companions: tuple[str, ...] = ()
    """Further ops that are built ahead of time along with it."""
    words: tuple[str, ...] = ()
    """What sets this variant apart from the declared op: see `given`."""

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return op_named, (self.name,)

    def __post_init__(self) -> None:
        declared = (arguments(self.statistic.of) if self.statistic else {}) | arguments(self.finish)
        self.optional = [name for name, each in declared.items() if each.is_optional]
        required = [name for name in declared if name not in self.optional]
        names = required + [name for name in self.optional if name in self.words]
        self.arguments = {name: declared[name] for name in names}
        self.scalars = [name for name, each in self.arguments.items() if each.role is Role.SCALAR]
        self.arrays = [name for name in self.arguments if name not in self.scalars]
        self.updated = [name for name in self.updates if name in self.arguments]
        self.result_dtype = next((word for word in self.words if word in ITEMSIZE), None)

    @property
    def declared(self) -> Op:
        """The op that this is a variant of, or else itself."""
        return OPS[self.name.partition("(")[0]]

    def given(self, *words: str) -> Op:
        """The variant that also has these optional arguments, this work type or this result dtype.

        It passes over the names of arguments that it does not declare.
        """
        base = self.declared
        own = tuple(
            w for w in (*base.optional, *WORK_DTYPES, *ITEMSIZE) if w in (*self.words, *words)
        )
        name = f"{base.name}({','.join(own)})"
        if own and name not in _VARIANTS:
            other, needed = base.on_integers, set(own) & set(base.optional)
            variant = replace(
                base,
                name=name,
                words=own,
                on_integers=other.given(*own) if other and needed <= set(other.optional) else None,
            )
            _VARIANTS.setdefault(name, variant)
        return _VARIANTS[name] if own else base

    def checked(self, scalars: Sequence[Any]) -> tuple[float, ...]:
        pairs = zip(scalars, self.scalars)
        return tuple([number(value, name, self.arguments[name].lowest) for value, name in pairs])

    def on(self, dtype: str) -> Op:
        """The op whose kernels run."""
        if dtype not in self.dtypes:
            raise TypeError(f"{self.name} does not take dtype {dtype}")
        own = self if dtype in FLOATS else self.on_integers or self
        return own.declared.given(*(word for word in own.words if word != own.result_dtype))


OPS: dict[str, Op] = {}
FUNCTIONS: dict[str, list[Op]] = {}
"""The ops behind each public function."""
_FORMER_NAMES: dict[str, str] = {}
_VARIANTS: dict[str, Op] = {}


def op_named(name: str) -> Op:
    """Raises KeyError if there is none."""
    base, _, words = name.partition("(")
    found = OPS[_FORMER_NAMES.get(base, base)].given(*words.rstrip(")").split(","))
    if words and found.name != name:
        raise KeyError(name)
    return found


def choose(function: str, value: Any) -> Op:
    """The op that a public function runs for this value of its deciding argument."""
    ops = FUNCTIONS[function]
    if type(value) is not int and ops[0].when:
        value = number(value, ops[0].when.argument)
    for each in ops:
        when = each.when
        if when is None or when.low <= value <= when.high:
            return each
    raise ValueError(f"{function} has no op for {value}")


def exact_choices(function: str) -> dict[float, Op]:
    """What `choose` gives for the values that have an op to themselves. A lookup is quicker."""
    ranges = ((each.when, each) for each in FUNCTIONS[function] if each.when)
    return {when.low: each for when, each in ranges if when.low == when.high}


def op(
    of: Statistic | None,
    *,
    name: str = "",
    family: str = "",
    serves: tuple[str, ...] | None = None,
    **facts: Any,
) -> Callable[[Callable[..., Any]], Op]:
    """Declare the decorated function as the finish of an op over the statistic `of`.

    By default it serves the public function of its name. `Op` explains the other keywords.
    """

    def declare(finish: Callable[..., Any]) -> Op:
        own = name or finish.__name__.rstrip("_")
        functions = (own,) if serves is None else serves
        kind = family or (of.family if of else "map")
        OPS[own] = declared = Op(own, of, finish, kind, functions, **facts)
        for function in functions:
            FUNCTIONS.setdefault(function, []).append(declared)
        if declared.formerly:
            _FORMER_NAMES[declared.formerly] = own
        return declared

    return declare


def statistic(
    name: str, of: Callable[..., Any], merge: Callable[..., Any], family: str = "fold", **facts: Any
) -> Statistic:
    """Declare a statistic, with an op of the same name whose results are its state."""
    declared = Statistic(name, of, merge, family)
    op(declared, name=name, serves=(), wide=True, **facts)(lambda state: tuple(state))
    return declared
