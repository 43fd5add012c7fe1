"""Measurements, their targets, and the Markdown table that shows them."""

import statistics
from dataclasses import dataclass

COMPARISON_HEADER = """\
| Work | slideaug | Peer | The peer | Ratio | Target |
|---|---|---|---|---|---|"""


def format_number(value: float, magnitude: float) -> str:
    return f"{value:,.{0 if magnitude >= 100 else 2 if magnitude >= 0.1 else 3}f}"


@dataclass
class Measurement:
    """Repeated samples of a throughput, a cost or a ratio."""

    samples: list[float]
    name: str = ""
    unit: str = ""  # Empty for rows or tiles per second.

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def convert_to_duration(self, units_per_second: float, unit: str) -> "Measurement":
        """Converts items per second to the time for one item."""
        return Measurement([units_per_second / rate for rate in self.samples], self.name, unit)

    def __str__(self) -> str:
        median, minimum, maximum = (
            format_number(value, self.median)
            for value in (self.median, min(self.samples), max(self.samples))
        )
        sample_range = f"({minimum} to {maximum})" if len(self.samples) > 1 else ""
        return " ".join(filter(None, (median, self.unit, sample_range)))


@dataclass(frozen=True)
class Target:
    """A lower bound on a throughput, or an upper bound on a measurement that has a unit."""

    bound: float
    is_ratio: bool = True


@dataclass
class Comparison:
    candidate: Measurement
    peer: Measurement | None = None
    target: Target | None = None
    remark: str = ""  # Replaces the verdict on `target`.

    def compute_ratio(self) -> Measurement | None:
        """The samples are those of every pair of rounds."""
        if self.peer is None:
            return None
        return Measurement([a / b for a in self.candidate.samples for b in self.peer.samples])

    def format_verdict(self) -> str:
        if self.target is None:
            return self.remark
        bound, unit = self.target.bound, self.candidate.unit
        measurement = self.compute_ratio() if self.target.is_ratio else self.candidate
        assert measurement is not None
        is_met = measurement.median <= bound if unit else measurement.median >= bound
        text = f"{bound:.3g}x" if self.target.is_ratio else f"{bound:,.0f} {unit}".strip()
        return f"{text}: {'met' if is_met else '**missed**'}"


def print_table_row(*cells: object) -> None:
    print(f"| {' | '.join('' if cell is None else str(cell) for cell in cells)} |", flush=True)


def print_comparison(comparison: Comparison) -> None:
    candidate, peer = comparison.candidate, comparison.peer
    ratio, verdict = comparison.compute_ratio(), comparison.format_verdict()
    print_table_row(candidate.name, candidate, peer and peer.name, peer, ratio, verdict)
