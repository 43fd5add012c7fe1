"""Trains with each framework as one of two ranks, and saves what the training step received.

Usage: framework_runs.py ADDRESS BAGS.npy DIRECTORY, with RANK and WORLD_SIZE in the environment.
A run is a list of epochs, and an epoch is a list of (dataset index, bag).
"""

import logging
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import accelerate
import lightning
import numpy as np
import slideaug
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

EPOCH_COUNT, RESUMED_EPOCH = 4, 2


def create_loader(dataset, client, wrapper, **options):
    if wrapper == "dataset":
        dataset = slideaug.AugmentedBags(dataset, client, seed=1)
    loader = DataLoader(dataset, **options)
    return slideaug.Prefetcher(loader, client, seed=1) if wrapper == "prefetcher" else loader


def unbatch(batch):
    return list(zip(batch[1].tolist(), batch[0], strict=True))


def run_ddp(create, dataset, wrapper):
    def train(first_epoch):
        loader = create(wrapper, sampler=DistributedSampler(dataset))
        model, epochs = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(24, 1)), []
        for epoch in range(first_epoch, EPOCH_COUNT):
            loader.sampler.set_epoch(epoch)
            if wrapper == "dataset":
                loader.dataset.set_epoch(epoch)
            epochs.append([])
            for batch in loader:
                model(batch[0]).sum().backward()
                epochs[-1] += unbatch(batch)
        return epochs

    return {"complete": train(0), "resumed": train(RESUMED_EPOCH)}


class BagRecorder(lightning.LightningModule):
    def __init__(self, create):
        super().__init__()
        self.linear, self.create, self.epochs = torch.nn.Linear(24, 1), create, {}

    def train_dataloader(self):
        return self.create()

    def training_step(self, batch, batch_index):
        self.epochs.setdefault(self.current_epoch, []).extend(unbatch(batch))
        return self.linear(batch[0]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def run_lightning(create, directory, uses_hook=False, **trainer_options):
    def train(callbacks=(), checkpoint_path=None):
        lightning.seed_everything(0, verbose=False)
        model = BagRecorder(create)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=EPOCH_COUNT,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=bool(callbacks),
            callbacks=list(callbacks),
            **trainer_options,
        )
        trainer.fit(model, None if uses_hook else create(), ckpt_path=checkpoint_path)
        return list(model.epochs.values())

    save = partial(ModelCheckpoint, directory, save_top_k=-1)
    return {
        "complete": train([save("{epoch}"), save("{step}", every_n_train_steps=3)]),
        "resumed": train(checkpoint_path=directory / f"epoch={RESUMED_EPOCH - 1}.ckpt"),
        "resumed_in_epoch": train(checkpoint_path=directory / "step=3.ckpt"),
    }


def run_fabric(create):
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    loader = fabric.setup_dataloaders(create())
    return {"complete": [[pair for batch in loader for pair in unbatch(batch)] for _ in range(2)]}


def run_accelerate(create, directory, wrap_prepared_loader=lambda loader: loader):
    def train(first_epoch, calls_set_epoch=False):
        accelerate.utils.set_seed(0)
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
        model, loader = accelerator.prepare(torch.nn.Linear(24, 1), create())
        loader, epochs = wrap_prepared_loader(loader), []
        if first_epoch:
            accelerator.load_state(directory)
        if calls_set_epoch:
            loader.set_epoch(first_epoch)
        for epoch in range(first_epoch, EPOCH_COUNT):
            epochs.append([])
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch[0]).sum())
                    synchronizations.append(accelerator.sync_gradients)
                epochs[-1] += unbatch(batch)
            if epoch + 1 == RESUMED_EPOCH:
                accelerator.save_state(directory)
                accelerator.wait_for_everyone()
        return epochs

    synchronizations = []
    return {
        "complete": train(0),
        "resumed": train(RESUMED_EPOCH, calls_set_epoch=True),
        "resumed_without_epoch": train(RESUMED_EPOCH),
        "synchronizations": synchronizations,
    }


def main(address, bags_path, directory):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rank, directory = int(os.environ["RANK"]), Path(directory)
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/store", rank=rank, world_size=2
    )
    client = slideaug.Client(address)
    dataset = [(torch.from_numpy(bag), index) for index, bag in enumerate(np.load(bags_path))]
    create = partial(create_loader, dataset, client)
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    ddp = {"strategy": "ddp", "devices": 2}
    results = {}
    for wrapper in ("plain", "prefetcher", "dataset"):
        root = directory / wrapper
        shuffled = partial(create, wrapper, shuffle=True)
        batched = partial(shuffled, batch_size=2, **workers)
        results[wrapper] = {
            "ddp": run_ddp(create, dataset, wrapper),
            "lightning": run_lightning(shuffled, root / "lightning", **ddp),
            "lightning_workers": run_lightning(
                partial(batched, persistent_workers=True), root / "workers", uses_hook=True, **ddp
            ),
            "lightning_one_device": run_lightning(
                partial(create, wrapper),
                root / f"rank{rank}",
                uses_hook=True,
                reload_dataloaders_every_n_epochs=1,
                devices=1,
            ),
            "fabric": run_fabric(shuffled),
            "accelerate": run_accelerate(shuffled, root / "accelerate"),
            "accelerate_workers": run_accelerate(batched, root / "accelerate_workers"),
        }
    results["prefetcher"]["accelerate_prepared"] = run_accelerate(
        partial(create, "plain", shuffle=True),
        directory / "prepared",
        lambda loader: slideaug.Prefetcher(loader, client, seed=1),
    )
    results["plain"]["accelerate_prepared"] = results["plain"]["accelerate"]
    torch.save(results, directory / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
