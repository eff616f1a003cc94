"""The only classes that a file may name: those marked `storable`, and NumPyro's own."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from ppl_models.core.codec.tagged import Builders, Tagged
from ppl_models.core.errors import DataError
from ppl_models.core.numpyro_internals import mask_of

_CLASSES: dict[str, Callable[..., object]] = {}
_TAGS: dict[type, str] = {}
_NUMPYRO_CLASSES = {
    name: found
    for module in (transforms, dist)
    for name, found in vars(module).items()
    if isinstance(found, type) and issubclass(found, dist.Distribution | transforms.Transform)
}
# Constraints without arguments, such as `positive`, and the classes of the others.
_CONSTRAINTS = {
    name: found
    for name, found in vars(constraints).items()
    if not name.startswith(("_", "dependent"))
    and issubclass(found if isinstance(found, type) else type(found), constraints.Constraint)
}
# A distribution has all of these as attributes, but accepts only one of them beside `scale_tril`.
_DERIVED_MATRICES = ("covariance_matrix", "precision_matrix", "scale_matrix", "rate_matrix")


def storable[Class: type](
    tag: str, if_absent: Mapping[str, object] | None = None
) -> Callable[[Class], Class]:
    """Allow a class in saved fits. It must keep each constructor argument as an attribute.

    ``if_absent`` gives what older files mean by lacking a field, where that is not its default.
    """

    def register(cls: Class) -> Class:
        _CLASSES[tag], _TAGS[cls] = functools.partial(cls, **if_absent or {}), tag
        return cls

    return register


def arguments(value: Any) -> dict[str, Any]:
    """The constructor arguments of a dataclass, distribution or transform, from its attributes."""
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    if type(value) is dist.TransformedDistribution:
        return {"base_distribution": value.base_dist, "transforms": value.transforms}
    if type(value) is dist.MaskedDistribution:
        return {"base_dist": value.base_dist, "mask": mask_of(value)}
    names = inspect.signature(type(value)).parameters
    return {name: getattr(value, name) for name in names if name not in ("validate_args", "domain")}


def parts(value: object) -> Tagged | None:
    """The tag and parts of a storable object or of one of NumPyro's; None for anything else."""
    cls = type(value)
    if cls in _TAGS:
        return "object", _TAGS[cls], arguments(value)
    if isinstance(value, type) and issubclass(value, dist.Distribution):
        if _NUMPYRO_CLASSES.get(value.__name__) is not value:
            raise _user_class_error(
                "emission", value, "a family's name or one of NumPyro's classes"
            )
        return "numpyro_class", value.__name__
    if isinstance(value, transforms.Transform) and cls is type(transforms.ExpTransform().inv):
        return "inverse_transform", value.inv
    if isinstance(value, dist.Distribution | transforms.Transform):
        if _NUMPYRO_CLASSES.get(cls.__name__) is not cls:
            raise _user_class_error("prior", cls, "a prior made of NumPyro's own classes")
        fields = arguments(value)
        if isinstance(value, transforms.AffineTransform | transforms.ExpTransform):
            fields["domain"] = value.domain
        return "numpyro", cls.__name__, fields
    if isinstance(value, constraints.Constraint):
        for name, known in _CONSTRAINTS.items():
            if known is cls:
                return "constraint", name, arguments(value)
            if type(known) is cls and not inspect.signature(cls).parameters:
                return "constraint", name, None
    return None


def _user_class_error(role: str, cls: type, replacement: str) -> DataError:
    """The error for a prior or an emission whose class the user wrote."""
    return DataError(
        f"The {role} uses {cls.__name__}, a class of your own, and a file holds no code. Fit with "
        f"{replacement}; or keep the estimates with fit.params.to_netcdf(path), and restore them "
        "with model.with_params(data, **xarray.load_dataset(path))."
    )


def _allowed[Found](known: dict[str, Found], name: str) -> Found:
    """Look up a name that a file gives, and refuse one that is not in ``known``."""
    if name not in known:
        raise DataError(f"the file asks for {name!r}, which is not part of ppl_models or NumPyro")
    return known[name]


def _numpyro_object(name: str, fields: dict[str, object]) -> object:
    if fields.get("scale_tril") is not None:
        fields = {key: value for key, value in fields.items() if key not in _DERIVED_MATRICES}
    return _allowed(_NUMPYRO_CLASSES, name)(**fields)


def _constraint(name: str, fields: dict[str, object] | None) -> object:
    found = _allowed(_CONSTRAINTS, name)
    return found if fields is None else found(**fields)


BUILDERS: Builders = {
    "object": lambda tag, fields: _allowed(_CLASSES, tag)(**fields),
    "numpyro": _numpyro_object,
    "numpyro_class": lambda name: _allowed(_NUMPYRO_CLASSES, name),
    "inverse_transform": lambda transform: transform.inv,
    "constraint": _constraint,
}
