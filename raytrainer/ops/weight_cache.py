"""Parameters in the layout and dtype that kernels read, with no per-call cast or concatenation."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

# The parameters that are concatenated along dimension 0, and the dtype of the result.
WeightSpec = tuple[Sequence[nn.Parameter], torch.dtype]


class FlatParameter:
    """Several of a module's parameters as views of one, which is optimized instead of them.

    Autograd, DDP and the optimizer spend host time on each tensor, whatever its size.
    """

    def __init__(self, members: Sequence[nn.Parameter]) -> None:
        self.members, self.parameter = list(members), members[0]
        if len(members) > 1:
            (requires_grad,) = {member.requires_grad for member in members}
            self.parameter = nn.Parameter(self.join([m.data for m in members]), requires_grad)
            for member, view in zip(members, self.split(self.parameter.data), strict=True):
                member.data = view

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return a view for each member of `flat`, which has the shape of `self.parameter`."""
        parts = flat.view(-1).split([member.numel() for member in self.members])
        return [part.view_as(member) for part, member in zip(parts, self.members, strict=True)]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`, into new memory."""
        return torch.cat([part.flatten() for part in parts]) if len(parts) > 1 else parts[0].clone()


class WeightCache:
    """One layer's weights by name, at fixed addresses, backed by a few `FlatParameter`s.

    An fp32 weight is a view of its parameter. Any other is a view of a copy, which
    `refresh_weights` updates before each forward pass. Without `merge_matrices`, each matrix has
    its own parameter: there are then more of them, but an fp32 gradient needs no copy.
    """

    def __init__(self, specs: Mapping[str, WeightSpec], merge_matrices: bool) -> None:
        names_by_kind: dict[tuple[Any, ...], list[str]] = {}
        self._shapes = {}
        # Largest first, so that odd sizes do not misalign the others.
        for name, (group, dtype) in sorted(specs.items(), key=lambda item: -item[1][0][0].numel()):
            first, is_matrix = group[0], group[0].dim() == 2  # weight decay applies to matrices
            is_separate = is_matrix and not (merge_matrices and first.requires_grad)
            kind = (dtype, first.requires_grad, is_matrix, is_separate and name)
            names_by_kind.setdefault(kind, []).append(name)
            self._shapes[name] = torch.Size([sum(map(len, group)), *first.shape[1:]])
        self.tensors: dict[str, Tensor] = {}
        self.trainable: list[FlatParameter] = []
        self._trainable_names: list[list[str]] = []
        self._copies: list[tuple[Tensor, Tensor]] = []  # (destination, source)
        for (dtype, requires_grad, *_), names in names_by_kind.items():
            flat = FlatParameter([member for name in names for member in specs[name][0]])
            values = flat.parameter.data.to(dtype)
            self.tensors |= self._split_by_name(values, names)
            if dtype != flat.parameter.dtype:
                self._copies.append((values.data, flat.parameter.data))
            if requires_grad:
                self.trainable.append(flat)
                self._trainable_names.append(names)
        self._members = [member for group, _ in specs.values() for member in group]
        self._frozen_versions: list[int] | None = None

    def attach(self) -> dict[str, Tensor]:
        """Return the weights, connected to their parameters in the autograd graph."""
        if not (self.trainable and torch.is_grad_enabled()):
            return self.tensors
        names = [name for names in self._trainable_names for name in names]
        parameters = (flat.parameter for flat in self.trainable)
        attached = _AttachWeights.apply(self, names, *parameters)
        return self.tensors | dict(zip(names, attached, strict=True))

    def allocate_gradients(self) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Return an empty gradient for each of `self.trainable`, and their views by weight name."""
        gradients = [torch.empty_like(flat.parameter) for flat in self.trainable]
        views: dict[str, Tensor] = {}
        for gradient, names in zip(gradients, self._trainable_names, strict=True):
            views |= self._split_by_name(gradient, names)
        return gradients, views

    def merge_gradients(self, by_name: Mapping[str, Tensor]) -> list[Tensor]:
        """The trainable weights' gradients to an fp32 gradient for each of `self.trainable`."""
        gradients, views = self.allocate_gradients()
        for index, (name, *other_names) in enumerate(self._trainable_names):
            if not other_names and by_name[name].dtype == torch.float32:
                gradients[index] = by_name[name].reshape_as(gradients[index])
                del views[name]
        copy_tensors((view, by_name[name]) for name, view in views.items())
        return gradients

    def take_stale_copies(self) -> list[tuple[Tensor, Tensor]]:
        """Return the (destination, source) pairs that the caller must copy."""
        if self.trainable:  # the fused optimizer does not reliably increment `_version`
            return self._copies
        versions = [member._version for member in self._members]
        is_current, self._frozen_versions = versions == self._frozen_versions, versions
        return [] if is_current else self._copies

    def _split_by_name(self, flat: Tensor, names: list[str]) -> dict[str, Tensor]:
        parts = flat.view(-1).split([self._shapes[name].numel() for name in names])
        return {n: part.view(self._shapes[n]) for n, part in zip(names, parts, strict=True)}


def refresh_weights(caches: Sequence[WeightCache], skipped_indices: Collection[int]) -> None:
    """Update all stale copies with one multi-tensor operation."""
    copy_tensors(
        pair
        for index, cache in enumerate(caches)
        if index not in skipped_indices
        for pair in cache.take_stale_copies()
    )


def copy_tensors(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy (destination, source) pairs, with one launch for each source dtype."""
    by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for destination, source in pairs:
        destinations, sources = by_dtype.setdefault(source.dtype, ([], []))
        destinations.append(destination)
        sources.append(source)
    for destinations, sources in by_dtype.values():
        torch._foreach_copy_(destinations, sources)


class _AttachWeights(torch.autograd.Function):
    """Returns the cached weights, and passes their gradients to the parameters."""

    @staticmethod
    def forward(ctx: Any, cache: WeightCache, names: list[str], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.cache, ctx.names = cache, names
        return tuple(cache.tensors[name].data for name in names)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.cache.merge_gradients(dict(zip(ctx.names, gradients, strict=True)))


_derived_by_module: WeakKeyDictionary[nn.Module, tuple[Any, Any]] = WeakKeyDictionary()


def cache_if_frozen[T](derive: Callable[..., T], module: nn.Module, *arguments: Any) -> T:
    """Return `derive(module, *arguments)`, cached until the module trains, moves or is loaded."""
    parameters = list(module.parameters())
    if any(parameter.requires_grad for parameter in parameters):
        _derived_by_module.pop(module, None)
        return derive(module, *arguments)
    key = (arguments, [(p.device, p.data_ptr(), p._version) for p in parameters])
    if module not in _derived_by_module or _derived_by_module[module][0] != key:
        _derived_by_module[module] = (key, derive(module, *arguments))
    return _derived_by_module[module][1]
