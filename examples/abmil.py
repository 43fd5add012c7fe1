"""An attention-MIL training loop. Augmentation adds only the lines marked `slideaug`.

python examples/abmil.py BAGS LABELS.csv MODELS

BAGS is a directory of .h5 or .pt bags. LABELS.csv has the columns slide_id, label and, if a patient
has several slides, case_id. MODELS is a directory with one denoiser, or the HOST:PORT of a server
that has one. The other examples import their network and their data handling from this file.
"""

import csv
import random
import sys
from pathlib import Path

import h5py
import slideaug  # slideaug
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

Row = dict[str, str]


def read_table(path: str) -> list[Row]:
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def read_bag(directory: str, row: Row) -> torch.Tensor:
    name = row["slide_id"].removesuffix(".svs")
    if (path := Path(directory, f"{name}.pt")).exists():
        return torch.as_tensor(torch.load(path)).float()
    with h5py.File(Path(directory, f"{name}.h5")) as file:
        return torch.from_numpy(file["features"][:]).float()


def get_patient(row: Row) -> str:
    return row.get("case_id") or row["slide_id"]


def split_by_patient(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Returns the rows of 70% of the patients, and those of the others."""
    patients = sorted(set(map(get_patient, rows)))
    held_out_patients = set(random.Random(0).sample(patients, round(0.3 * len(patients))))
    training_rows = [row for row in rows if get_patient(row) not in held_out_patients]
    return training_rows, [row for row in rows if get_patient(row) in held_out_patients]


class BagDataset(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, bag_directory: str, rows: list[Row], classes: list[str]) -> None:
        self.bag_directory, self.rows, self.classes = bag_directory, rows, classes

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        row = self.rows[index]
        return read_bag(self.bag_directory, row), self.classes.index(row["label"])


class Abmil(nn.Module):
    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(feature_count, 256), nn.ReLU())
        self.attention = nn.Sequential(nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 1))
        self.classifier = nn.Linear(256, class_count)

    def forward(self, bag: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(bag)
        logits: torch.Tensor = self.classifier((self.attention(hidden).softmax(1) * hidden).sum(1))
        return logits


def create_backend(models: str, device: str = "auto") -> slideaug.Backend:  # slideaug
    return slideaug.Engine(models, device) if Path(models).is_dir() else slideaug.Client(models)


def add_whitening(model: nn.Module, backend: slideaug.Backend) -> nn.Module:  # slideaug
    has_whitening = any(info.has_whitening for info in backend.list_models())
    return nn.Sequential(slideaug.Whitening.fetch(backend), model) if has_whitening else model


def main(bag_directory: str, labels_path: str, models: str) -> None:
    torch.manual_seed(0)
    rows = read_table(labels_path)
    classes = sorted({row["label"] for row in rows})
    training_set, test_set = (
        BagDataset(bag_directory, subset, classes) for subset in split_by_patient(rows)
    )
    data_loader = DataLoader(training_set, shuffle=True, num_workers=2)
    model: nn.Module = Abmil(training_set[0][0].shape[1], len(classes))

    backend = create_backend(models)  # slideaug
    loader = slideaug.Prefetcher(data_loader, backend, seed=0)  # slideaug
    model = add_whitening(model, backend)  # slideaug

    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for epoch in range(10):
        for bag, label in loader:
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(bag), label))
            optimizer.step()
        with torch.no_grad():
            correct = [int(model(bag).argmax() == label) for bag, label in DataLoader(test_set)]
        print(f"epoch {epoch}: held-out accuracy {sum(correct) / len(correct):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
