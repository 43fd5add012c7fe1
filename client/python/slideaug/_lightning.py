"""The callback that Lightning adds to every Trainer, through this package's entry points.

Lightning passes neither the epoch nor a checkpoint to a dataset, so without the callback a resumed
run would repeat the draws of its first epochs. The callback stores nothing in checkpoints.
"""

import importlib
from functools import partial
from typing import Any

from slideaug._training_context import TrainingContext


class StepPublisher:
    """Publishes the step before each iteration over a loader, whose workers fetch immediately."""

    package_name: str

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        TrainingContext.publish_step(trainer.global_step)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        TrainingContext.publish_step(checkpoint.get("global_step", 0))

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        TrainingContext.publish_step(trainer.global_step)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        TrainingContext.publish_step(0)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        TrainingContext.publish_step(0)

    def __reduce__(self) -> tuple[Any, ...]:
        return create_callback, (self.package_name,)


def create_callback(package_name: str) -> Any:
    """Lightning is published under two names, and each requires its own base class."""
    bases = (StepPublisher, importlib.import_module(package_name).Callback)
    return type("SlideaugStepPublisher", bases, {"package_name": package_name})()


create_lightning_callback = partial(create_callback, "lightning.pytorch")
create_pytorch_lightning_callback = partial(create_callback, "pytorch_lightning")
