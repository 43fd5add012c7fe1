"""Unpacks the downloads of the README's quick start into a cohort and a reference.

python examples/prepare_lung.py HIPT_ARCHIVE SITES.csv

Writes lung/ and lung.csv (the cohort), and reference/ and reference.csv (the other cancers).
"""

import csv
import io
import sys
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

BAG_PATTERN = "vit256mean_tcga_slide_embeddings/*.pt"
LABEL_TABLE_PATTERN = "tcga_lung_subset.csv.zip"


def read_members(archive_path: Path, pattern: str) -> Iterator[tuple[PurePosixPath, bytes]]:
    with tarfile.open(archive_path) as archive:
        for member in archive:
            path = PurePosixPath(member.name)
            if path.match(pattern) and (file := archive.extractfile(member)):
                yield path, file.read()


def read_lung_labels(archive_path: Path) -> dict[str, str]:
    """Maps each slide ID, without its file extension, to LUAD or LUSC."""
    _, contents = next(read_members(archive_path, LABEL_TABLE_PATTERN))
    with zipfile.ZipFile(io.BytesIO(contents)) as archive:
        rows = csv.DictReader(archive.read(archive.namelist()[0]).decode().splitlines())
    return {row["slide_id"].removesuffix(".svs"): row["oncotree_code"] for row in rows}


def write_table(name: str, columns: Iterable[str], rows: list[tuple[str, ...]]) -> None:
    with Path(f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *rows])
    print(f"wrote {name}/ and {name}.csv: {len(rows)} slides")


def main(archive_path: Path, sites_path: Path) -> None:
    labels = read_lung_labels(archive_path)
    site_lines = sites_path.read_text("latin1").splitlines()
    sites = {row["TSS Code"]: row for row in csv.DictReader(site_lines, delimiter=";")}
    lung_rows: list[tuple[str, ...]] = []
    reference_rows: list[tuple[str, ...]] = []
    for path, contents in read_members(archive_path, BAG_PATTERN):
        # A barcode starts with TCGA-<tissue source site>-<participant>.
        slide_id, case_id, site_code = path.stem, path.stem[:12], path.stem[5:7]
        site = sites.get(site_code)
        if slide_id in labels:
            output_directory = Path("lung")
            lung_rows.append((slide_id, case_id, site_code, labels[slide_id]))
        elif site and "Lung" not in site["Study Name"]:
            output_directory = Path("reference")
            reference_rows.append((slide_id, case_id, site["Source Site"], site["Study Name"]))
        else:
            continue
        output_directory.mkdir(exist_ok=True)
        (output_directory / path.name).write_bytes(contents)
    write_table("lung", ("slide_id", "case_id", "site", "label"), lung_rows)
    write_table("reference", ("slide_id", "case_id", "site", "cohort"), reference_rows)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
