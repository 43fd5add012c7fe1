"""Workbooks, tile identity and unused flags in slideaug-trainer."""

import shutil
import zipfile

import pytest
from cohorts import create_cohort, get_cohort_flags, read_split
from format_v1 import fixtures
from PIL import Image
from program import run_trainer, run_trainer_expecting_failure


@pytest.mark.parametrize("has_inline_strings", [False, True])
def test_workbook_gives_same_folds_as_csv(tmp_path, has_inline_strings):
    xlsxwriter = pytest.importorskip("xlsxwriter")
    labels = create_cohort(tmp_path, patient_count=12, slides_per_patient=2)
    options = {"constant_memory": has_inline_strings}
    with xlsxwriter.Workbook(tmp_path / "labels.xlsx", options) as workbook:
        workbook.add_worksheet("Read me").write_column("A1", ["Columns", "slide_id", "label"])
        sheet, bold = workbook.add_worksheet("Slides"), workbook.add_format({"bold": True})
        sheet.write("A1", "Cohort")
        sheet.write_row("AA3", ["Case ID", "Slide ID", "Label"])
        for index, record in enumerate(labels.itertuples()):
            row_index, patient_number = 3 + index, index // 2
            if has_inline_strings:
                sheet.write_number(row_index, 26, 100 + patient_number)
            elif index % 2 == 0:
                sheet.merge_range(row_index, 26, row_index + 1, 26, record.case_id)
            sheet.write_rich_string(row_index, 27, record.slide_id[:2], bold, record.slide_id[2:])
            sheet.write_formula(row_index, 28, f'="{record.label}"', None, record.label)
        sheet.write_row(27, 26, ["p999", "unlabelled"])
        sheet.write_formula(27, 28, "=NA()", None, "#N/A")
        hidden_sheet = workbook.add_worksheet("Draft")
        hidden_sheet.write_row("A1", ["slide_id", "label"])
        hidden_sheet.hide()
    with zipfile.ZipFile(tmp_path / "labels.xlsx") as archive:
        assert (b"inlineStr" in archive.read("xl/worksheets/sheet2.xml")) == has_inline_strings
    shutil.copy(tmp_path / "bags/000.0.h5", tmp_path / "bags/unlabelled.h5")

    run_trainer("folds", *get_cohort_flags(tmp_path), "--out", tmp_path / "csv")
    flags = ("--labels", tmp_path / "labels.xlsx", "--drop-missing", "--out", tmp_path / "xlsx")
    stdout = run_trainer("folds", tmp_path / "bags", *flags)
    assert "have no label (unlabelled)" in stdout
    assert "24 files (a: 12, b: 12) of 12 patients" in stdout
    assert read_split(tmp_path / "xlsx/splits_0.csv") == read_split(tmp_path / "csv/splits_0.csv")


def test_workbook_with_two_tables_is_rejected(tmp_path):
    xlsxwriter = pytest.importorskip("xlsxwriter")
    create_cohort(tmp_path, patient_count=1)
    with xlsxwriter.Workbook(tmp_path / "labels.xlsx") as workbook:
        for name in ("North", "South"):
            workbook.add_worksheet(name).write_row("A1", ["slide_id", "label"])
    flags = ("--labels", tmp_path / "labels.xlsx", "--out", tmp_path / "folds")
    message = run_trainer_expecting_failure("folds", tmp_path / "bags", *flags)
    assert "labels.xlsx: expected one worksheet with a table; got 'North' and 'South'" in message


def test_tile_classifier_is_not_reused_after_tiles_change_at_equal_size(tmp_path):
    def write_tiles(angle):
        for path in fixtures.TILE_DIRECTORY.iterdir():
            Image.open(path).rotate(angle).save(tmp_path / f"tiles/{path.stem}.bmp")

    (tmp_path / "tiles").mkdir()
    command = ("tiles", tmp_path / "tiles", *fixtures.TILES_COMMAND[2:], "--out", tmp_path / "run")
    write_tiles(0)
    run_trainer(*command)
    write_tiles(180)
    assert "different data or settings" in run_trainer_expecting_failure(*command)


@pytest.mark.parametrize(
    ("command", "flags", "expected_error"),
    [
        ("mil", ("--model", "lung"), "--model requires --server"),
        ("folds", ("--drop-shared",), "--drop-shared requires --splits"),
        ("tiles", ("--reference", "tile.png"), "--reference applies only to"),
    ],
)
def test_flag_without_effect_is_rejected(tmp_path, command, flags, expected_error):
    flags = (*get_cohort_flags(tmp_path), *flags, "--out", tmp_path)
    assert expected_error in run_trainer_expecting_failure(command, *flags)
