"""Label tables, split tables, and the folds that the trainer derives from them."""

import shutil

import pytest
from cohorts import create_cohort, get_cohort_flags, pd, read_split
from program import run_trainer, run_trainer_expecting_failure


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    """Holds a cohort with two slides per patient, and its three folds in folds/."""
    directory = tmp_path_factory.mktemp("tables")
    create_cohort(directory, slides_per_patient=2)
    flags = ("--out", directory / "folds", "--folds", 3)
    stdout = run_trainer("folds", *get_cohort_flags(directory), *flags)
    assert "72 files (a: 36, b: 36) of 36 patients, in 3 folds" in stdout
    return directory


@pytest.fixture
def labels(cohort_directory):
    return pd.read_csv(cohort_directory / "labels.csv", dtype=str)


@pytest.fixture
def expected_split(cohort_directory):
    return read_split(cohort_directory / "folds/splits_0.csv")


def compute_first_split(cohort_directory, tmp_path, *flags):
    run_trainer("folds", cohort_directory / "bags", *flags, "--out", tmp_path / "out")
    return read_split(tmp_path / "out/splits_0.csv")


def get_folds_error(cohort_directory, tmp_path, *flags):
    command = ("folds", cohort_directory / "bags", *flags, "--out", tmp_path / "out")
    return run_trainer_expecting_failure(*command)


def write_table(path, text):
    """Writes `text` without newline translation, and returns `path`."""
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize("group_column", ["case_id", "site"])
def test_folds_are_grouped_and_stratified(cohort_directory, labels, tmp_path, group_column):
    flags = ("--out", tmp_path, "--folds", 3, *(["--by-site"] if group_column == "site" else []))
    run_trainer("folds", *get_cohort_flags(cohort_directory), *flags)
    labels, test_ids = labels.set_index("slide_id"), []
    for fold_index in range(3):
        split = read_split(tmp_path / f"splits_{fold_index}.csv")
        train, val, test = (labels.loc[sorted(split[name])] for name in ("train", "val", "test"))
        assert sum(subset.case_id.nunique() for subset in (train, val, test)) == 36
        assert not set(test[group_column]) & {*train[group_column], *val[group_column]}
        assert list(test.label.value_counts()) == [12, 12]
        assert {link.stem for link in (tmp_path / f"fold-{fold_index}").iterdir()} == split["train"]
        test_ids += split["test"]
    assert sorted(test_ids) == sorted(labels.index)


TABLE_FORMATTERS = {
    "excel": lambda table: "\ufeff" + table.to_csv(index=False, sep=";", lineterminator="\r\n"),
    "title": lambda table: "Our cohort, by slide\n\n" + table.to_csv(sep="\t") + "\t\t\n\n",
    "uppercase": lambda table: table.to_csv(index=False).upper().replace("_", " "),
    "quoted": lambda table: table.assign(note='a, "b"\nc').to_csv(index=False, quoting=1),
    "paths": lambda table: table.assign(slide_id="D:\\x\\" + table.slide_id + ".SVS").to_csv(),
    "shuffled": lambda table: pd.concat([table, table[:3]]).sample(frac=1, random_state=0).to_csv(),
    "floats": lambda table: table.assign(
        label=[f"{index // 2 % 2}{['', '.0', '.0e+00'][index % 3]}" for index in range(len(table))]
    ).to_csv(),
}


@pytest.mark.parametrize("table_format", TABLE_FORMATTERS)
def test_table_format_does_not_change_folds(
    cohort_directory, labels, expected_split, tmp_path, table_format
):
    table_path = write_table(tmp_path / "labels.csv", TABLE_FORMATTERS[table_format](labels))
    flags = ("--labels", table_path, "--folds", 3)
    assert compute_first_split(cohort_directory, tmp_path, *flags) == expected_split


def test_stamp_patient_and_slide_tables_are_joined(
    cohort_directory, labels, expected_split, tmp_path
):
    table = labels.rename(columns={"case_id": "PATIENT", "label": "isMSIH"})
    table = table.assign(FILENAME=table.slide_id + ".h5")
    table[["PATIENT", "isMSIH"]].drop_duplicates().to_csv(tmp_path / "clini.csv", index=False)
    table[["PATIENT", "FILENAME"]].to_csv(tmp_path / "slides.csv")
    flags = ("--labels", tmp_path / "clini.csv", tmp_path / "slides.csv", "--folds", 3)
    message = get_folds_error(cohort_directory, tmp_path, *flags)
    assert "--label-column to one of: patient, ismsih" in message
    split = compute_first_split(cohort_directory, tmp_path, *flags, "--label-column", "isMSIH")
    assert split == expected_split


def test_split_format_does_not_change_fold(cohort_directory, labels, expected_split, tmp_path):
    subset_by_slide = {slide_id: name for name, ids in expected_split.items() for slide_id in ids}
    subsets = labels.slide_id.map(subset_by_slide)
    boolean_table = pd.DataFrame(
        {name: list(subsets == name) for name in expected_split}, index=list(labels.slide_id)
    )
    augdiff_labels = labels.assign(image_id=labels.slide_id, type_label=1 * (labels.label == "b"))
    augdiff_columns = [
        augdiff_labels.loc[subsets == name, ["case_id", "image_id", "type_label"]]
        .reset_index(drop=True)
        .add_prefix(f"{name}_")
        for name in expected_split
    ]
    label_flags = ("--labels", cohort_directory / "labels.csv")
    for text, flags in (
        ((cohort_directory / "folds/splits_0.csv").read_text(), label_flags),
        (boolean_table.to_csv(), label_flags),
        (labels.assign(fold_0=subsets, fold_1=subsets).to_csv(sep="\t", index=False), label_flags),
        (pd.concat(augdiff_columns, axis=1).to_csv(), ()),
    ):
        splits_path = write_table(tmp_path / "splits.csv", text)
        split = compute_first_split(cohort_directory, tmp_path, "--splits", splits_path, *flags)
        assert split == expected_split
        shutil.rmtree(tmp_path / "out")


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("p000,000.0,b,s0", "label 'b' of '000.0' conflicts with 'a' at"),
        ("p999,999,a,s0", "have no file in"),
        ("p999,999,a,s0,x", ":74: expected at most 4 cells, as in the header; got 5"),
        ('p999,"999,a,s0', ":74: a quotation mark is not closed"),
        ("p999,,a,s0", ":74: the slide ID is missing"),
    ],
    ids=["conflicting-label", "missing-bag", "extra-field", "unclosed-quote", "empty-slide-id"],
)
def test_invalid_row_is_reported(cohort_directory, labels, tmp_path, line, expected_error):
    table_path = write_table(tmp_path / "labels.csv", labels.to_csv(index=False) + line)
    assert expected_error in get_folds_error(cohort_directory, tmp_path, "--labels", table_path)


def test_missing_labels_are_reported_or_dropped(cohort_directory, labels, tmp_path):
    text = labels.to_csv().replace("000.1,a", "000.1,N/A")
    flags = ("--labels", write_table(tmp_path / "labels.csv", text))
    message = get_folds_error(cohort_directory, tmp_path, *flags)
    assert "have no label (000.1); --drop-missing" in message
    split = compute_first_split(cohort_directory, tmp_path, *flags, "--drop-missing")
    assert set(labels.slide_id) - set.union(*split.values()) == {"000.1"}


def test_utf16_table_is_rejected(cohort_directory, labels, tmp_path):
    table_path = tmp_path / "labels.csv"
    labels.to_csv(table_path, encoding="utf-16")
    assert "CSV UTF-8" in get_folds_error(cohort_directory, tmp_path, "--labels", table_path)


def test_patient_leakage_in_published_lung_splits_is_detected(data_directory, tmp_path):
    lung_directory = data_directory / "bags/lung"
    table_flags = ("--labels", lung_directory / "labels.csv", "--splits", lung_directory / "splits")
    command = ("folds", lung_directory / "pt_files", *table_flags, "--out", tmp_path)
    message = run_trainer_expecting_failure(*command)
    assert "75 listed slides have no file" in message
    assert message.count("patients are in more than one partition (TCGA-") == 10
    run_trainer(*command, "--drop-missing", "--drop-shared")
    available_ids = {path.stem for path in (lung_directory / "pt_files").iterdir()}
    for fold_index in range(10):
        split = read_split(tmp_path / f"splits_{fold_index}.csv")
        published_split = read_split(lung_directory / f"splits/splits_{fold_index}.csv")
        assert split["test"] == published_split["test"] & available_ids
        patient_ids = [{slide_id[:12] for slide_id in slide_ids} for slide_ids in split.values()]
        assert sum(map(len, patient_ids)) == len(set.union(*patient_ids))


@pytest.mark.parametrize(
    ("splits_name", "labels_name"),
    [
        ("clam/splits_0.csv", "clam/tumor_vs_normal_dummy_clean.csv"),
        ("clam/splits_0_bool.csv", "clam/tumor_vs_normal_dummy_clean.csv"),
        ("augdiff/SICAPv2/fold0.csv", None),
        ("augdiff/UnitoPatho/fold0.csv", None),
    ],
)
def test_published_split_tables_are_read(
    data_directory, cohort_directory, tmp_path, splits_name, labels_name
):
    tables_directory = data_directory / "tables"
    table = pd.read_csv(tables_directory / splits_name, dtype=str, index_col=0)
    if "bool" in splits_name:
        expected = {name: set(table.index[table[name] == "True"]) for name in table}
    else:
        suffix = "" if labels_name else "_image_id"
        expected = {name: set(table[name + suffix].dropna()) for name in ("train", "val", "test")}
    (tmp_path / "bags").mkdir()
    for slide_id in set.union(*expected.values()):
        (tmp_path / f"bags/{slide_id}.ndpi.h5").symlink_to(cohort_directory / "bags/000.0.h5")
    flags = ("--labels", tables_directory / labels_name) if labels_name else ()
    flags += ("--splits", tables_directory / splits_name, "--drop-shared")
    split = compute_first_split(tmp_path, tmp_path, *flags)
    assert split["test"] == expected["test"]
    assert split["train"] <= expected["train"]
    assert len(split["train"]) > 0.6 * len(expected["train"])
