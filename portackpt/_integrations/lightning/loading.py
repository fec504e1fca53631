"""Builds a LightningModule or LightningDataModule from the hyperparameters in a checkpoint."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import torch

from ..._api.load import load
from ..._engine.placement import MapLocation
from ..._engine.trust import Trusted
from ..._errors import MismatchError, UnsupportedError, naming, warn
from ..._storage import streams
from . import hparams_files, packages

T = TypeVar("T")

# LightningCLI's names of a function to call and a class to build.
_NAMED_CODE = ("_instantiator", "_class_path")
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def load_from_checkpoint(
    cls: type[T],
    /,
    checkpoint_path: streams.FileLike,
    map_location: MapLocation = None,
    hparams_file: str | os.PathLike[str] | None = None,
    strict: bool | None = None,
    weights_only: bool | None = None,
    *,
    trusted: Trusted = (),
    **overrides: Any,
) -> T:
    """Build a Lightning module from a checkpoint's hyperparameters and weights.

    Use it in place of `cls.load_from_checkpoint`, which reads only torch's
    format, whatever the plug-in.

    Args:
        cls: A subclass of `LightningModule` or `LightningDataModule`.
        checkpoint_path: The path, URL or binary file object of a checkpoint
            that a `Trainer` saved, in portackpt's format or in torch's.
        map_location: Chooses devices by saved device, as in `torch.load`.
        hparams_file: A YAML or CSV file whose hyperparameters take the place of
            the saved ones.
        strict: Whether the saved weights must have exactly the module's keys.
            By default the module's `strict_loading` decides.
        weights_only: It is accepted as in Lightning's method, and has no
            effect. Only `trusted` widens what a file may use.
        trusted: The classes and functions that objects in the checkpoint may
            use, as in `portackpt.load`.
        **overrides: Arguments for `cls`, which replace saved hyperparameters.
            `storage_options` goes to a URL's back end instead, unless `cls` has
            an argument of that name.

    Returns:
        The new instance of `cls`, with the saved state.

    Raises:
        MismatchError: No `Trainer` saved the file, or its weights do not fit.
        UnsupportedError: A hyperparameter names a class for `LightningCLI` to
            import. Pass the object in `overrides`.
        UntrustedError: The file needs a class or function that is not in
            `trusted`. The other errors of `portackpt.load` apply too.
        TypeError: `cls` is another kind of class, or does not take an override.
        ValueError: `hparams_file` is malformed or seems to misspell a key.

    Examples:
        >>> import lightning.pytorch as pl, torch
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from portackpt.lightning import CheckpointIO, load_from_checkpoint
        >>> trainer = pl.Trainer(
        ...     plugins=[CheckpointIO()],
        ...     max_epochs=1,
        ...     devices=1,
        ...     enable_model_summary=False,
        ...     enable_progress_bar=False,
        ... )
        >>> trainer.fit(trained := BoringModel())
        >>> trainer.save_checkpoint("run.ckpt")
        >>> model = load_from_checkpoint(BoringModel, "run.ckpt", "cpu")
        >>> torch.equal(model.layer.weight, trained.layer.weight)
        True
    """
    modules, data_modules = packages.each("LightningModule"), packages.each("LightningDataModule")
    if not (isinstance(cls, type) and issubclass(cls, modules + data_modules)):
        raise TypeError(
            f"expected a subclass of LightningModule or LightningDataModule, but got {cls!r}"
        )
    name = streams.name_of(checkpoint_path)
    options = _take_storage_options(cls, [checkpoint_path, hparams_file], overrides)
    checkpoint = load(checkpoint_path, map_location, trusted=trusted, storage_options=options)
    with naming(name):
        if not (isinstance(checkpoint, dict) and "pytorch-lightning_version" in checkpoint):
            raise MismatchError(
                "the file has no pytorch-lightning_version, so it was not saved by a Lightning "
                "Trainer",
                "build the model yourself and use portackpt.restore",
            )
        packages.each("utilities.migration.migrate_checkpoint")[0](checkpoint)
        if hparams_file is not None:
            key = cast(Any, cls).CHECKPOINT_HYPER_PARAMS_KEY
            given = hparams_files.read(hparams_file, options, checkpoint.get(key, {}))
            _refuse_misspelt(cls, checkpoint, given, overrides, streams.name_of(hparams_file))
            checkpoint[key] = given
        built = _build(cls, checkpoint, overrides)
        if isinstance(built, modules):
            _fill(built, checkpoint, strict, name)
        elif cls.__qualname__ in checkpoint:
            built.load_state_dict(checkpoint[cls.__qualname__])
    return cast(T, built)


def _take_storage_options(cls: Any, files: list[object], overrides: dict[str, Any]) -> Any:
    """Data modules often have a hyperparameter of this name, which has to stay an override."""
    own, takes_any = _keywords(cls)
    is_override = "storage_options" in own or (takes_any and not any(map(streams.is_url, files)))
    return None if is_override else overrides.pop("storage_options", None)


def _keywords(cls: Any) -> tuple[set[str], bool]:
    """The names that the class takes, and whether it takes any other too."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    named = {parameter.name for parameter in parameters if parameter.kind in _BY_KEYWORD}
    return named, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _refuse_misspelt(
    cls: Any, checkpoint: dict[str, Any], given: Any, overrides: dict[str, Any], file: str
) -> None:
    """Keys that the class does not take are dropped, since Lightning logs the data module's too.

    One that the checkpoint does not know either may be meant for an argument that has no value.
    """
    named, takes_any = _keywords(cls)
    if takes_any or checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME) in named:
        return
    known = named.union(_NAMED_CODE, *(checkpoint.get(key, ()) for key in _HYPERPARAMETERS))
    unknown = [str(key) for key in given if key not in known]
    if unknown and (unset := sorted(named - {*given, *overrides})):
        raise ValueError(
            f"{file} has {', '.join(unknown)}, which {cls.__name__} does not take, and lacks "
            f"{', '.join(unset)}; correct the spelling, or remove what it does not take"
        )


def _build(cls: Any, checkpoint: dict[str, Any], overrides: dict[str, Any]) -> Any:
    saved = checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    named, takes_any = _keywords(cls)

    is_from_cli = "_instantiator" in saved
    for key in _NAMED_CODE:
        saved.pop(key, None)
    # After `save_hyperparameters(config)`, they are all one argument.
    container = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME)
    saved.update({key: value for key, value in overrides.items() if key != container})
    if container in named:
        return cls(**{container: saved, **{k: v for k, v in overrides.items() if k in named}})

    arguments = {k: v for k, v in saved.items() if (takes_any or k in named) and k not in overrides}
    for key, value in arguments.items():
        if is_from_cli and _names_a_class(value):
            raise UnsupportedError(
                f"{cls.CHECKPOINT_HYPER_PARAMS_KEY}/{key} names a class for LightningCLI to "
                "import, and portackpt never imports what a file names",
                f"build the object yourself and pass {key}=...",
            )
    return cls(**arguments, **overrides)


def _names_a_class(value: object) -> bool:
    if isinstance(value, Mapping):
        return "class_path" in value or any(map(_names_a_class, value.values()))
    return isinstance(value, (list, tuple)) and any(map(_names_a_class, value))


def _fill(module: Any, checkpoint: dict[str, Any], strict: bool | None, file: str) -> None:
    module.configure_model()
    module.on_load_checkpoint(checkpoint)
    state = checkpoint["state_dict"]
    try:
        keys = module.load_state_dict(
            state, strict=module.strict_loading if strict is None else strict
        )
    except RuntimeError as error:
        raise MismatchError(
            f"state_dict does not fit {type(module).__name__}",
            "override the hyperparameters that changed, or pass strict=False to skip keys that "
            f"only one side has. {error}",
        ) from error
    if keys and keys.missing_keys:
        warn(f"{file}: state_dict lacks {keys.missing_keys}, which keep their initial values")
    if keys and keys.unexpected_keys:
        warn(f"{file}: state_dict has {keys.unexpected_keys}, which the module lacks")
    tensors = (value for value in state.values() if isinstance(value, torch.Tensor))
    if (first := next(tensors, None)) is not None:
        module.to(first.device)
