"""Attention MIL under Lightning with DistributedDataParallel.

python examples/lightning_ddp.py BAGS LABELS.csv MODELS --accelerator cpu --devices 2

The three arguments are those of abmil.py. Lightning shards and shuffles the Prefetcher as it does a
plain DataLoader, and each rank and epoch gets its own random draws.
"""

import argparse

import lightning
import slideaug
import torch
from abmil import Abmil, BagDataset, add_whitening, create_backend, read_table, split_by_patient
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

Batch = tuple[torch.Tensor, torch.Tensor]


class BagDataModule(lightning.LightningDataModule):
    def __init__(self, bag_directory: str, labels_path: str, models: str) -> None:
        super().__init__()
        rows = read_table(labels_path)
        self.models, self.classes = models, sorted({row["label"] for row in rows})
        self.training_set, self.validation_set = (
            BagDataset(bag_directory, subset, self.classes) for subset in split_by_patient(rows)
        )

    def train_dataloader(self) -> slideaug.Prefetcher:
        # Lightning has selected this rank's GPU by now, so an Engine uses that one.
        backend = create_backend(self.models)
        loader = DataLoader(self.training_set, shuffle=True)
        return slideaug.Prefetcher(loader, backend, p=0.5, seed=0)

    def val_dataloader(self) -> DataLoader[Batch]:
        return DataLoader(self.validation_set)  # Validation bags are never augmented.


class Classifier(lightning.LightningModule):
    def __init__(self, network: torch.nn.Module, class_count: int) -> None:
        super().__init__()
        self.network, self.accuracy = network, MulticlassAccuracy(class_count)

    def training_step(self, batch: Batch) -> torch.Tensor:
        bag, label = batch
        return torch.nn.functional.cross_entropy(self.network(bag), label)

    def validation_step(self, batch: Batch) -> None:
        bag, label = batch
        self.accuracy.update(self.network(bag), label)
        self.log("balanced_accuracy", self.accuracy, prog_bar=True, batch_size=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bags", "labels", "models"):
        parser.add_argument(name)
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", default="auto")
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    data = BagDataModule(arguments.bags, arguments.labels, arguments.models)
    network = Abmil(data.training_set[0][0].shape[1], len(data.classes))
    network = add_whitening(network, create_backend(arguments.models, "cpu"))
    trainer = lightning.Trainer(
        accelerator=arguments.accelerator, devices=arguments.devices, strategy="ddp", max_epochs=10
    )
    trainer.fit(Classifier(network, len(data.classes)), datamodule=data)
    trainer.print(f"held-out balanced accuracy {trainer.callback_metrics['balanced_accuracy']:.2f}")


if __name__ == "__main__":
    main()
