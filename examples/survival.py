"""Survival prediction with attention MIL and Cox's partial likelihood.

python examples/survival.py BAGS LABELS.csv MODELS

The arguments are those of abmil.py. LABELS.csv has the columns case_id, slide_id, survival_months
and censorship, which is 1 for a censored patient and 0 for a death.
"""

import sys

import slideaug
import torch
from abmil import (
    Abmil,
    Row,
    add_whitening,
    create_backend,
    get_patient,
    read_bag,
    read_table,
    split_by_patient,
)
from torch import Tensor
from torch.utils.data import DataLoader

Patient = tuple[Tensor, float, bool]  # The bag, the time, and whether the event was observed.


def read_patients(bag_directory: str, rows: list[Row]) -> list[Patient]:
    """Concatenates the slides of each patient, so that each outcome counts once."""
    slides: dict[str, list[Row]] = {}
    for row in rows:
        slides.setdefault(get_patient(row), []).append(row)
    return [
        (
            torch.cat([read_bag(bag_directory, row) for row in patient_rows]),
            float(patient_rows[0]["survival_months"]),
            float(patient_rows[0]["censorship"]) == 0,
        )
        for patient_rows in slides.values()
    ]


def predict_risks(model: torch.nn.Module, patients: list[Patient]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the log relative hazards, with the times and the event flags."""
    bags, times, events = zip(*patients, strict=True)
    risks = torch.cat([model(bag[None])[0] for bag in bags])
    return risks, torch.tensor(times), torch.tensor(events)


def compute_cox_loss(risks: Tensor, times: Tensor, events: Tensor) -> Tensor:
    """A censored patient contributes only to risk sets. Ties follow Breslow's method."""
    is_at_risk = times[None] >= times[:, None]
    log_likelihoods = risks - risks.where(is_at_risk, -torch.inf).logsumexp(1)
    return -log_likelihoods[events].sum() / events.sum().clamp(min=1)


def compute_c_index(risks: Tensor, times: Tensor, events: Tensor) -> float:
    """Harrell's C: the fraction of comparable pairs whose earlier event has the higher risk."""
    is_later = (times[None] > times[:, None]) | ((times[None] == times[:, None]) & ~events)
    scores = ((risks[:, None] - risks[None]).sign() + 1) / 2
    return float(scores[events[:, None] & is_later].mean())


def main(bag_directory: str, labels_path: str, models: str) -> None:
    torch.manual_seed(0)
    training_set, validation_set = (
        read_patients(bag_directory, rows) for rows in split_by_patient(read_table(labels_path))
    )
    backend = create_backend(models)
    model = add_whitening(Abmil(training_set[0][0].shape[1], 1), backend)
    # A batch is a list of patients, whose bags differ in length. Only this loader is augmented.
    data_loader = DataLoader[Patient](training_set, 32, shuffle=True, collate_fn=list)  # type: ignore[arg-type]
    loader = slideaug.Prefetcher(data_loader, backend, seed=0)

    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for epoch in range(10):
        for patients in loader:
            optimizer.zero_grad()
            torch.autograd.backward(compute_cox_loss(*predict_risks(model, patients)))
            optimizer.step()
        with torch.no_grad():
            c_index = compute_c_index(*predict_risks(model, validation_set))
        print(f"epoch {epoch}: held-out C-index {c_index:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
