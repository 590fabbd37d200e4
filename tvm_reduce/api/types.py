"""Types that tell an editor that an array gives an array, and a tensor a tensor."""

from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeVar,
    cast,
    overload,
)

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Array = np.ndarray[Any, Any]
Axis = int | tuple[int, ...] | None
_Rest = ParamSpec("_Rest")
_Kind = TypeVar("_Kind")
_OfArray = TypeVar("_OfArray", covariant=True)
_OfTensor = TypeVar("_OfTensor", covariant=True)


class MinMax(NamedTuple, Generic[_Kind]):
    min: _Kind
    max: _Kind


class MeanVar(NamedTuple, Generic[_Kind]):
    mean: _Kind
    var: _Kind


class BatchNormStats(NamedTuple, Generic[_Kind]):
    mean: _Kind
    var_sum: _Kind


class _IsTensor(Protocol):
    """Without PyTorch installed, `Tensor` itself would match anything."""

    def is_floating_point(self) -> bool: ...


class _IsLazy(Protocol):
    def __dask_graph__(self) -> Any: ...


class Function(Protocol[_Rest, _OfArray, _OfTensor]):
    @overload
    def __call__(self, x: _IsTensor, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _OfTensor: ...
    @overload
    def __call__(self, x: _IsLazy, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> Any: ...
    @overload
    def __call__(self, x: object, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _OfArray: ...
    @overload
    def __call__(self, *, x: object, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, *, logits: object, **kwargs: Any) -> Any: ...


class Gives(Generic[_OfArray, _OfTensor]):
    """A decorator that changes nothing but its function's type."""

    def __call__(
        self, function: Callable[Concatenate[Any, _Rest], Any]
    ) -> "Function[_Rest, _OfArray, _OfTensor]":
        return cast("Function[_Rest, _OfArray, _OfTensor]", function)


gives_same_kind: "Gives[Array, Tensor]" = Gives()
gives_min_max: "Gives[MinMax[Array], MinMax[Tensor]]" = Gives()
gives_mean_var: "Gives[MeanVar[Array], MeanVar[Tensor]]" = Gives()
gives_statistics: "Gives[BatchNormStats[Array], BatchNormStats[Tensor]]" = Gives()
