"""Types that tell an editor that an array gives an array, and a tensor a tensor."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, Protocol, cast, overload

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Array = np.ndarray[Any, Any]
Axis = int | tuple[int, ...] | None


class MinMax[Kind](NamedTuple):
    min: Kind
    max: Kind


class MeanVar[Kind](NamedTuple):
    mean: Kind
    var: Kind


class BatchNormStats[Kind](NamedTuple):
    mean: Kind
    var_sum: Kind


class _IsTensor(Protocol):
    """Without PyTorch installed, `Tensor` itself would match anything."""

    def is_floating_point(self) -> bool: ...


class _IsLazy(Protocol):
    def __dask_graph__(self) -> Any: ...


class Function[**Rest, OfArray, OfTensor](Protocol):
    @overload
    def __call__(self, x: _IsTensor, /, *args: Rest.args, **kwargs: Rest.kwargs) -> OfTensor: ...
    @overload
    def __call__(self, x: _IsLazy, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Any: ...
    @overload
    def __call__(self, x: object, /, *args: Rest.args, **kwargs: Rest.kwargs) -> OfArray: ...
    @overload
    def __call__(self, *, x: object, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, *, logits: object, **kwargs: Any) -> Any: ...


class Gives[OfArray, OfTensor]:
    """A decorator that changes nothing but its function's type."""

    def __call__[**Rest](
        self, function: Callable[Concatenate[Any, Rest], Any]
    ) -> Function[Rest, OfArray, OfTensor]:
        return cast("Function[Rest, OfArray, OfTensor]", function)


gives_same_kind: Gives[Array, Tensor] = Gives()
gives_min_max: Gives[MinMax[Array], MinMax[Tensor]] = Gives()
gives_mean_var: Gives[MeanVar[Array], MeanVar[Tensor]] = Gives()
gives_statistics: Gives[BatchNormStats[Array], BatchNormStats[Tensor]] = Gives()
