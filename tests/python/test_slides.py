"""Tiling slides, compared with openslide-python."""

import io
import json
import shutil

import h5py
import numpy as np
import pytest
from images import create_image, read_tiles
from PIL import Image
from program import measure_peak_memory_bytes, run_expecting_failure, run_program, run_unchecked

openslide = pytest.importorskip("openslide")
tifffile = pytest.importorskip("tifffile")
write_slide = pytest.importorskip("bench.slides").write_slide

CMU = "CMU-1-Small-Region.svs"
TCGA = "TCGA-CR-7395-01A-01-TS1.svs"
NDPI = "test3-TRITC 2 (560).ndpi"
CMU_STEM, TCGA_STEM = CMU.removesuffix(".svs"), TCGA.removesuffix(".svs")
TISSUE_TILE = Image.new("RGB", (256, 256), (220, 130, 180))


def compare_with_openslide(slide_path, tiles, level, region_size):
    """Returns the mean and the maximum absolute error. The reference resizes with a box filter."""
    errors = []
    with openslide.OpenSlide(slide_path) as slide:
        for position, tile in tiles.items():
            region = slide.read_region(position, level, (region_size, region_size))
            opaque_region = Image.alpha_composite(Image.new("RGBA", region.size, "white"), region)
            expected = opaque_region.convert("RGB").resize(tile.shape[:2], Image.Resampling.BOX)
            errors.append(np.abs(tile - np.asarray(expected, float)))
    return np.mean(errors), np.max(errors)


@pytest.mark.parametrize(
    ("slide_name", "flags", "level", "region_size", "mean_tolerance", "max_tolerance"),
    [
        (CMU, (), 0, 256, 0, 0),
        (CMU, ("--mpp", 1), 0, 512, 0.5, 1),
        (TCGA, ("--slide-mpp", 0.25), 1, 256, 0.01, 1),
        (TCGA, ("--slide-mpp", 0.5, "--size", 459), 0, 459, 0, 0),
        (NDPI, (), 1, 281, 1, 100),
        ("dicom_camelyon_jpeg", ("--mpp", 29, "--size", 64), 0, 64, 0, 0),
    ],
)
def test_real_slides_match_openslide(
    data_directory, tmp_path, slide_name, flags, level, region_size, mean_tolerance, max_tolerance
):
    slide_path = data_directory / "slides" / slide_name
    run_program("tiles", slide_path, "--out", tmp_path, *flags)
    tiles = read_tiles(tmp_path)
    assert len(tiles) >= 10
    file_path = next(slide_path.iterdir()) if slide_path.is_dir() else slide_path
    mean_error, max_error = compare_with_openslide(file_path, tiles, level, region_size)
    print(f"{slide_name} {flags}: mean error {mean_error:.3f}, maximum {max_error}")
    assert mean_error <= mean_tolerance
    assert max_error <= max_tolerance
    assert "kind: slide" in run_program("inspect", slide_path)


def test_directory_with_two_dicom_series_is_rejected(data_directory, tmp_path):
    (path,) = (data_directory / "slides/dicom_camelyon_jpeg").iterdir()
    series_uid = openslide.OpenSlide(path).properties["dicom.SeriesInstanceUID"].encode()
    shutil.copy(path, tmp_path / "a.dcm")
    (tmp_path / "b.dcm").write_bytes(path.read_bytes().replace(series_uid, b"2" + series_uid[1:]))
    assert "several slides" in run_expecting_failure("inspect", tmp_path)


def test_tissue_detection_excludes_background(data_directory, tmp_path):
    command = ("tiles", data_directory / "slides" / CMU, "--out")
    run_program(*command, tmp_path / "all", "--min-tissue", 0)
    run_program(*command, tmp_path / "tissue")
    all_tiles, tissue_tiles = read_tiles(tmp_path / "all"), read_tiles(tmp_path / "tissue")
    assert len(all_tiles) == (2220 // 256) * (2967 // 256)
    for position, tile in all_tiles.items():
        stained_fraction = (tile.min(2) < 200).mean()
        assert stained_fraction > 0.03 if position in tissue_tiles else stained_fraction < 0.25
    thumbnail = np.asarray(Image.open(next((tmp_path / "tissue").glob("*.thumbnail.jpg"))), int)
    for overlay_color in ((0, 170, 0), (0, 60, 220)):
        assert (np.abs(thumbnail - overlay_color).max(2) < 90).sum() > 1000
    assert "a different tiling" in run_expecting_failure(*command, tmp_path / "all")


def test_unknown_resolution_fails_only_that_slide(data_directory, tmp_path):
    command = ("tiles", data_directory / "slides", "--out")
    message = run_expecting_failure(*command, tmp_path / "a")
    assert f"{TCGA}: has no resolution metadata; specify it with --slide-mpp" in message
    assert "dicom_camelyon_jpeg: has 28.969 micrometres per pixel, too coarse" in message
    run_unchecked(*command, tmp_path / "b", "--slide-mpp", 0.25)
    assert read_tiles(tmp_path / "b" / TCGA_STEM)
    expected_positions = read_tiles(tmp_path / "a" / CMU_STEM).keys()
    assert read_tiles(tmp_path / "b" / CMU_STEM).keys() == expected_positions


@pytest.mark.parametrize("tile_shape", [None, (128, 128)])
def test_tiff_resolution_tags_are_used_unless_screen_dpi(tmp_path, tile_shape):
    pixels, path = np.asarray(create_image(700, 600)), tmp_path / "plain [1].TIF"
    command = ("tiles", path, "--out", tmp_path, "--min-tissue", 0)
    tiff_options = {"tile": tile_shape, "resolutionunit": "INCH"}
    tifffile.imwrite(path, pixels, resolution=(50_800, 50_800), **tiff_options)
    run_program(*command, "--region", "100,50,600,300")
    tiles = read_tiles(tmp_path)
    assert tiles.keys() == {(100, 50), (356, 50)}
    np.testing.assert_array_equal(tiles[356, 50], pixels[50:306, 356:612])
    assert "region must lie within" in run_expecting_failure(*command, "--region", "0,0,701,9")
    tifffile.imwrite(path, pixels, resolution=(72, 72), **tiff_options)
    assert "--slide-mpp" in run_expecting_failure(*command)


def test_unscanned_areas_are_background(tmp_path):
    pixels, path = np.asarray(TISSUE_TILE), tmp_path / "sparse.svs"
    tifffile.imwrite(
        path,
        iter([pixels, None, None, pixels]),
        shape=(512, 512, 3),
        dtype=np.uint8,
        tile=(256, 256),
        description="Aperio Image|MPP = 0.5",
        metadata=None,
    )
    run_program("tiles", path, "--out", tmp_path / "tissue", "--slide-mpp", 0.5)
    assert read_tiles(tmp_path / "tissue").keys() == {(0, 0), (256, 256)}
    run_program("tiles", path, "--out", tmp_path / "all", "--slide-mpp", 0.5, "--min-tissue", 0)
    assert (read_tiles(tmp_path / "all")[256, 0] == 255).all()


def write_jpeg_slide(path, description, modify_streams=lambda streams: None):
    """Writes 700 x 700 pixels as 3 x 3 JPEG tiles, which are not aligned with the output tiles."""
    streams = []
    for index in range(9):
        stream = io.BytesIO()
        create_image(240, 240, index).save(stream, "JPEG", subsampling=2)
        streams.append(stream.getvalue())
    modify_streams(streams)
    tifffile.imwrite(
        path,
        iter(streams),
        shape=(700, 700, 3),
        dtype=np.uint8,
        tile=(240, 240),
        compression="jpeg",
        photometric="ycbcr",
        subsampling=(2, 2),
        description=description,
        metadata=None,
    )


@pytest.mark.parametrize("description", ["Aperio Image|MPP = 0.5", "generic"])
@pytest.mark.parametrize("tile_size", [100, 350])
def test_jpeg_slide_with_omitted_tile_matches_openslide(tmp_path, description, tile_size):
    def omit_last_tile(streams):
        streams[-1] = b""

    path = tmp_path / "slide.tiff"
    write_jpeg_slide(path, description, omit_last_tile)
    flags = ("--slide-mpp", 0.5, "--min-tissue", 0, "--size", tile_size)
    run_program("tiles", path, "--out", tmp_path / "tiles", *flags)
    tiles = read_tiles(tmp_path / "tiles")
    assert len(tiles) == (700 // tile_size) ** 2
    assert compare_with_openslide(path, tiles, 0, tile_size) == (0, 0)


def test_truncated_jpeg_tile_fails_the_slide(tmp_path):
    def truncate_centre_tile(streams):
        streams[4] = streams[4][: len(streams[4]) // 2]

    path = tmp_path / "slide.tiff"
    write_jpeg_slide(path, "generic", truncate_centre_tile)
    flags = ("--slide-mpp", 0.5, "--min-tissue", 0)
    assert "JPEG" in run_expecting_failure("tiles", path, "--out", tmp_path / "tiles", *flags)


def test_tile_grid_starts_at_scan_bounds(tmp_path):
    """A Leica slide stores its scan at an offset within a larger canvas."""
    description = """<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
      <collection sizeX="2000000" sizeY="2000000"><image>
        <pixels><dimension sizeX="512" sizeY="512" r="0" ifd="0"/></pixels>
        <view sizeX="256000" sizeY="256000" offsetX="500000" offsetY="150000"/>
        <device model="" version=""/><creationDate/><scanSettings>
        <objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>
        <illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>
      </image></collection></scn>"""
    pixels, path = np.asarray(create_image(512, 512)), tmp_path / "slide.scn"
    tifffile.imwrite(path, pixels, tile=(256, 256), description=description, metadata=None)
    run_program("tiles", path, "--out", tmp_path, "--slide-mpp", 0.5, "--min-tissue", 0)
    tiles = read_tiles(tmp_path)
    assert tiles.keys() == {(x, y) for x in (1000, 1256) for y in (300, 556)}
    np.testing.assert_array_equal(tiles[1256, 300], pixels[:256, 256:])


@pytest.mark.parametrize(
    ("file_name", "attributes", "tile_size"),
    [
        (f"{TCGA_STEM}.h5", {"patch_size": 200, "patch_level": 1}, 200),
        (f"{TCGA_STEM}_patches.h5", {"patch_size": 128, "patch_size_level0": 256}, 128),
    ],
    ids=["clam", "trident"],
)
def test_coordinate_file_selects_tiles(data_directory, tmp_path, file_name, attributes, tile_size):
    slide_path = data_directory / "slides" / TCGA
    positions = [(2000, 1000), (600, 1400), (4300, 3500)]
    with h5py.File(tmp_path / file_name, "w") as file:
        file.create_dataset("coords", data=positions).attrs.update(attributes)
    run_program("tiles", slide_path, "--coords", tmp_path, "--out", tmp_path)
    tiles = read_tiles(tmp_path)
    assert tiles.keys() == set(positions)
    assert tiles[600, 1400].shape == (tile_size, tile_size, 3)
    _, max_error = compare_with_openslide(slide_path, tiles, level=1, region_size=tile_size)
    assert max_error <= 1


def test_incompatible_coordinate_file_is_rejected(data_directory, tmp_path):
    command = ("tiles", data_directory / "slides" / CMU, "--out", tmp_path, "--coords")
    for file_name, expected_error in (
        ("coords_only.h5", "another slide's"),
        ("C3L-03262-22.h5", "has no tile size attributes"),
    ):
        coords_path = data_directory / "bags/clam" / file_name
        assert expected_error in run_expecting_failure(*command, coords_path)


def test_extract_skips_invalid_slides_and_resumes(data_directory, tmp_path, encoder_directory):
    slides_directory, output_directory = tmp_path / "slides", tmp_path / "bags"
    (slides_directory / "site").mkdir(parents=True)
    slide_bytes = (data_directory / "slides" / CMU).read_bytes()
    corrupt_bytes = slide_bytes[:400_000] + bytes(200_000) + slide_bytes[600_000:]
    (slides_directory / "a truncated.svs").write_bytes(slide_bytes[: len(slide_bytes) // 2])
    (slides_directory / "b corrupt.svs").write_bytes(corrupt_bytes)
    (slides_directory / "site/valid.v1.svs").write_bytes(slide_bytes)
    write_slide(slides_directory / "blank.tiff", 1024, [TISSUE_TILE], lambda x, y: False)
    flags = ("--encoder", encoder_directory, "--out", output_directory, "--views", "hed")
    command = ("extract", slides_directory, *flags)

    result = run_unchecked(*command)
    assert result.returncode == 1
    no_tissue_warning = "blank.tiff: no complete tile contains enough tissue"
    for expected_error in ("a truncated.svs: ", "b corrupt.svs: ", no_tissue_warning):
        assert expected_error in result.stderr
    output_names = sorted(path.name for path in output_directory.rglob("*.*"))
    assert output_names == ["blank.h5", "valid.v1.h5"]
    with h5py.File(output_directory / "blank.h5") as file:
        assert (file["features"].shape, file["coords"].shape) == ((0, 32), (0, 2))
    with h5py.File(output_directory / "site/valid.v1.h5") as file:
        assert dict(file["coords"].attrs) == {
            "patch_size": 256,
            "patch_size_level0": 256,
            "patch_level": 0,
            "mpp": 0.499,
            "level0_magnification": 20,
            "target_magnification": 20,
        }
        assert json.loads(file.attrs["recipe"])["settings"]["views"] == ["original", "hed"]

    (slides_directory / "b corrupt.svs").unlink()
    (slides_directory / "a truncated.svs").write_bytes(slide_bytes)
    assert "extracted 1 of 3 bags, 2 already up to date" in run_program(*command)
    assert "extracted with different settings" in run_expecting_failure(*command, "--size", 224)


def test_extract_writes_one_bag_per_tile_directory(tmp_path, encoder_directory):
    for patient_id in ("01", "02"):
        directory = tmp_path / "tiles" / patient_id
        directory.mkdir(parents=True)
        for index in range(3):
            create_image(50 + index, 50, index).save(directory / f"p_x{index}_y7_class0.PNG")
    truncated_path = tmp_path / "tiles/02/p_x1_y7_class0.PNG"
    truncated_path.write_bytes(truncated_path.read_bytes()[:200])
    (tmp_path / "tiles/labels.csv").write_text("path,label\n")
    command = ("extract", tmp_path / "tiles", "--encoder", encoder_directory, "--out", tmp_path)
    for _ in range(2):
        assert f"{truncated_path}: not an image" in run_expecting_failure(*command)
    with h5py.File(tmp_path / "01.h5") as complete, h5py.File(tmp_path / "02.h5") as incomplete:
        assert incomplete["coords"][()].tolist() == [[0, 7], [2, 7]]
        assert list(incomplete["tiles"].asstr()) == ["p_x0_y7_class0.PNG", "p_x2_y7_class0.PNG"]
        np.testing.assert_allclose(incomplete["features"], complete["features"][::2], atol=1e-4)


def test_extract_memory_is_constant_up_to_ten_gigapixels(tmp_path, encoder_directory, is_long_run):
    peak_bytes = []
    # The tissue is a square in a corner, aligned to the tiles of the downsampled levels.
    for slide_size, tissue_size in ((25_000, 8192), (100_000, 49_152 if is_long_run else 16_384)):
        path, extent = tmp_path / f"{slide_size}.tiff", tissue_size / slide_size
        write_slide(path, slide_size, [TISSUE_TILE], lambda x, y, extent=extent: max(x, y) < extent)
        flags = ("--encoder", encoder_directory, "--out", tmp_path)
        peak_bytes.append(measure_peak_memory_bytes("extract", path, *flags))
        with h5py.File(path.with_suffix(".h5")) as file:
            row_count = len(file["features"])
        print(f"{slide_size} px: {row_count} tiles, {peak_bytes[-1] / 1e6:.0f} MB")
        assert row_count == pytest.approx((tissue_size / 256) ** 2, rel=0.1)
    # The larger slide has 600 MB more tile pixels, or 7 GB more in a long run.
    assert peak_bytes[1] - peak_bytes[0] < 150e6
