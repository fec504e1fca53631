"""`TrainerMixin`: the only file that uses the Trainer's private methods."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import transformers
from accelerate.utils import gather_object

from ..._backends.rng import RNG
from ..._engine.trust import Trusted
from ..._errors import UnsupportedError, warn
from . import contents, folders
from .run import Run, uploads_checkpoints, why_unsupported

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_SHARDED_ON_LOADING = "is_distributed_loading_by_transformers"
_WRAPPED = ("_save_checkpoint", "_get_output_dir", "_run_epoch", "_finalize_training")
# For a checkpoint of ours, these do not call the next class's.
_REPLACED = (
    *("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state", "_load_from_checkpoint"),
    *("_load_optimizer_and_scheduler", "_load_rng_state", "_load_best_model"),
)


def _check_bases(cls: type) -> None:
    stock, later = transformers.Trainer, cls.__mro__[cls.__mro__.index(TrainerMixin) + 1 :]
    if stock not in later:
        raise TypeError(
            "TrainerMixin must come before Trainer among the base classes; write `class "
            f"{cls.__name__}(TrainerMixin, Trainer)`, in that order"
        )
    if missing := [name for name in _WRAPPED + _REPLACED if not hasattr(stock, name)]:
        raise UnsupportedError(
            f"the Trainer of Transformers {transformers.__version__} has no {', '.join(missing)}, "
            "which TrainerMixin needs",
            "install transformers==5.27.1, or leave the mixin out",
        )
    decided = {name for base in cls.__mro__[: -len(later) - 1] for name in vars(base)}
    for base in later[: later.index(stock)]:
        if skipped := [name for name in _REPLACED if name in vars(base) and name not in decided]:
            raise TypeError(
                f"TrainerMixin would take the place of {base.__name__}.{skipped[0]}, and so may "
                f"lose state; write `class {cls.__name__}({base.__name__}, TrainerMixin, "
                f"Trainer)` to run both, or `{skipped[0]} = TrainerMixin.{skipped[0]}` in your "
                "class to skip that method"
            )


class TrainerMixin(_Base):  # type: ignore[misc]
    """Makes a Hugging Face `Trainer` save its checkpoints with portackpt.

    List it before `Trainer` among your class's bases. Each `checkpoint-N`
    folder then keeps the model, the optimizer, the scheduler, the scaler and
    the random streams in `state.h5`, which is written in the background.

    Args:
        *args: The arguments of `Trainer`.
        **kwargs: The keyword arguments of `Trainer`.

    Attributes:
        background_saves: Set it to True or False in your class to choose
            whether saves run in the background. By default they do, unless a
            callback has an `on_save`, which may read the folder.
        trusted: Set it in your class to the classes that the state of the
            optimizer or the model needs, as in `portackpt.restore`.

    Raises:
        TypeError: `Trainer` does not come after the mixin, or the mixin would
            hide another base class's save or load method.
        UnsupportedError: The installed `Trainer` lacks a method that the mixin
            needs, or the model is sharded in a way whose optimizer cannot be
            saved.

    Examples:
        >>> import os, torch, transformers
        >>> from portackpt.huggingface import TrainerMixin
        >>> class MyTrainer(TrainerMixin, transformers.Trainer):
        ...     background_saves = True
        >>> config = transformers.GPT2Config(n_layer=1, n_embd=12)
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> tokens = torch.arange(4)
        >>> data = [{"input_ids": tokens, "labels": tokens}]
        >>> args = transformers.TrainingArguments("run", max_steps=2)
        >>> output = MyTrainer(model, args, train_dataset=data).train()
        {'train_runtime': ...}
        >>> os.path.exists("run/checkpoint-2/state.h5")
        True
    """

    background_saves: bool | None = None
    trusted: Trusted = ()
    __run: Run | None = None
    __tracked: contents.Weights | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _check_bases(cls)  # not in __init__, which a Trainer in front of the mixin would not call
        return object.__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """For a model that was sharded on loading, the Trainer insists on `save_only_model`.

        Its reason is that it cannot save the optimizer, which the mixin can.
        """
        given = [*args, *kwargs.values()]
        settings = next((a for a in given if isinstance(a, transformers.TrainingArguments)), None)
        is_sharded = any(getattr(each, _SHARDED_ON_LOADING, False) is True for each in given)
        if (
            not (is_sharded and settings)
            or settings.save_only_model
            or settings.save_strategy == "no"
        ):
            super().__init__(*args, **kwargs)
            return
        settings.save_only_model = True
        try:
            super().__init__(*args, **kwargs)
        finally:
            settings.save_only_model = False
        self.args.save_only_model = False  # a subclass may have copied the settings
        if reason := why_unsupported(self):
            raise UnsupportedError(
                f"neither TrainerMixin nor the Trainer can save the optimizer under {reason}",
                "pass save_only_model=True or save_strategy='no'",
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as `Trainer.train` does, and wait for the last save.

        When it resumes, it skips an unfinished or damaged checkpoint with a
        warning, and takes the one before. Under a setup that the mixin does not
        support, such as DeepSpeed, it warns and leaves saving and resuming to
        the `Trainer`.

        Args:
            resume_from_checkpoint: True for the latest checkpoint, or a
                checkpoint's folder. The stock `Trainer`'s folders work too.
            *args: The further arguments of `Trainer.train`.
            **kwargs: The further keyword arguments of `Trainer.train`.

        Returns:
            The `TrainOutput` of `Trainer.train`.

        Raises:
            CorruptError: There are finished checkpoints, but all are damaged.
            MismatchError: The checkpoint does not fit the model or the
                optimizer.
            UnsupportedError: The checkpoint was saved by the mixin, which does
                not support this run's setup.

        Examples:
            >>> import torch, transformers
            >>> from portackpt.huggingface import TrainerMixin
            >>> class MyTrainer(TrainerMixin, transformers.Trainer):
            ...     pass
            >>> config = transformers.GPT2Config(n_layer=1, n_embd=12)
            >>> model = transformers.GPT2LMHeadModel(config)
            >>> tokens = torch.arange(4)
            >>> data = [{"input_ids": tokens, "labels": tokens}]
            >>> for n in (1, 2):  # the second run resumes the first
            ...     args = transformers.TrainingArguments("run", max_steps=n)
            ...     trainer = MyTrainer(model, args, train_dataset=data)
            ...     output = trainer.train(resume_from_checkpoint=n > 1)
            {'train_runtime': ...}
            >>> output.global_step
            2
        """
        if reason := why_unsupported(self):
            warn(
                f"TrainerMixin does not support {reason}, so the Trainer saves and resumes by "
                "itself"
            )
            return super().train(resume_from_checkpoint, *args, **kwargs)
        with self.__running() as run:
            return super().train(run.to_resume(resume_from_checkpoint), *args, **kwargs)

    @contextlib.contextmanager
    def __running(self) -> Iterator[Run]:
        try:
            with Run(self, self.__weights) as self.__run:
                yield self.__run
        finally:
            self.__run = None

    def __weights(self, model: Any = None) -> contents.Weights:
        """One for each model, however often it is trained. `train` may build the model anew."""
        model = contents.bare(self.model if model is None else model)
        if self.__tracked is None or self.__tracked.model is not model:
            self.__tracked = contents.Weights(model, self.args)
        return self.__tracked

    def __draft(self, folder: str | None) -> contents.Draft | None:
        return self.__run.draft_for(folder) if self.__run else None

    def __resumes(self, folder: str | None, part: str = "model") -> bool:
        """A part that the file lacks is left to the Trainer, since a subclass may have saved it."""
        if not folder or not folders.is_ours(folder):
            return False
        if reason := why_unsupported(self):
            raise UnsupportedError(
                f"{folder} was saved by TrainerMixin, which cannot resume under {reason}",
                f"call portackpt.restore({{'model': model}}, '{folder}/{folders.FILE}') before "
                "you make the Trainer, and leave out `resume_from_checkpoint`",
            )
        return part == "model" or folders.holds(folder, part)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            if self.__run or not why_unsupported(self):
                run = self.__run or stack.enter_context(self.__running())
                stack.enter_context(run.drafting(self._get_output_dir(trial)))
            super()._save_checkpoint(model, trial, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a folder for `from_pretrained`, as `Trainer.save_model` does.

        When the `Trainer` calls this to write a checkpoint, the weights go to
        that checkpoint's `state.h5` instead.

        Args:
            output_dir: The folder. By default it is the `output_dir` of the
                `TrainingArguments`.
            _internal_call: The `Trainer` sets this in its own calls.

        Raises:
            OSError: The folder cannot be written.

        Examples:
            >>> import os, transformers
            >>> from portackpt.huggingface import TrainerMixin
            >>> class MyTrainer(TrainerMixin, transformers.Trainer):
            ...     pass
            >>> config = transformers.GPT2Config(n_layer=1, n_embd=12)
            >>> model = transformers.GPT2LMHeadModel(config)
            >>> args = transformers.TrainingArguments("run")
            >>> MyTrainer(model, args).save_model("final")
            >>> os.path.exists("final/model.safetensors")
            True
        """
        draft = self.__draft(output_dir)
        if self.__run and draft and (self.args.should_save or draft.is_collective):
            self.__run.add_weights(draft)
        if not draft or uploads_checkpoints(self.args):  # the hub gets the weights from the folder
            super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if draft := self.__draft(output_dir):
            draft.tree["optimizer"] = contents.unwrapped(self.optimizer)
            if others := contents.outside_of(self.model, draft.tree["optimizer"]):
                draft.tree["parameters"] = others
            draft.tree["scheduler"] = self.lr_scheduler.state_dict()
        else:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not (draft := self.__draft(output_dir)):
            super()._save_scaler(output_dir)
        elif self.accelerator.scaler is not None:
            draft.tree["scaler"] = self.accelerator.scaler.state_dict()

    def _save_rng_state(self, output_dir: str) -> None:
        if draft := self.__draft(output_dir):
            draft.tree["rng"] = gather_object([RNG().state_dict()])
        else:
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.__resumes(resume_from_checkpoint):
            self.__weights(model).restore(resume_from_checkpoint, self.trusted)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        """The model is restored again, since the optimizer's state is known by its paths."""
        if self.__resumes(checkpoint):
            optimizer = contents.unwrapped(self.optimizer)
            self.__weights().restore(
                checkpoint,
                self.trusted,
                parameters=contents.outside_of(self.model, optimizer),
                optimizer=optimizer,
                scheduler=self.lr_scheduler,
                scaler=self.accelerator.scaler,
            )
        if not self.__resumes(checkpoint, "optimizer"):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str) -> None:
        if self.__resumes(checkpoint, "rng"):
            contents.restore_rng(checkpoint, self.args, self.state.global_step)
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if self.__resumes(self.state.best_model_checkpoint):
            self.__weights().restore(self.state.best_model_checkpoint, self.trusted)
        else:
            super()._load_best_model()

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Resumed at `max_steps`, the stock Trainer takes one more step before it looks."""
        if self.__run:
            self.__weights()  # it has to see the frozen parameters before training does
            self.__run.point_at_best()
        if self.__run and self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self.__run:
            self.__run.finish()
        return super()._finalize_training(*args, **kwargs)
