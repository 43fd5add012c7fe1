"""The colours and the scale of TIFF and DICOM slides, compared with tifffile and imagecodecs.

Each group of slides shares one directory, so that one run of the program tiles all of them.
"""

import io

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from images import create_image, read_tiles
from PIL import Image
from program import run_expecting_failure, run_program, run_unchecked

TILE_SIZE = 64
# Neither side is a multiple of the stored tile size.
PIXELS = np.asarray(create_image(208, 144))
PLANES = PIXELS.transpose(2, 0, 1)
YCBCR_PIXELS = np.asarray(Image.fromarray(PIXELS).convert("YCbCr"))
HALF_MICROMETRE = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
RESOLUTION_TAGS = {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER"}
JPEG_OPTIONS = {"compression": "jpeg", "compressionargs": {"level": 95}}
RGB_JPEG_OPTIONS = {"compression": "jpeg", "compressionargs": {"level": 95, "outcolorspace": "rgb"}}
PLANAR_OPTIONS = {"pixels": PLANES, "planarconfig": "separate"}
APERIO_OPTIONS = {"ome": False, "description": "Aperio Image|MPP = 0.5"}


def write_tiff(path, pixels=PIXELS, ome=True, metadata=(), patched_tags=(), **options):
    """Writes `pixels`, then overwrites the tags in `patched_tags` as a faulty writer would."""
    metadata = HALF_MICROMETRE | dict(metadata) if ome else None
    options = {"tile": (48, 80), "photometric": "rgb", "compression": "zlib"} | options
    tifffile.imwrite(path, pixels, ome=ome, metadata=metadata, **options)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in dict(patched_tags).items():
            file.pages[0].tags[name].overwrite(value)


def create_channel_options(pixels, **channel):
    metadata = {"axes": "CYX", "Channel": channel}
    return {"pixels": pixels, "photometric": "minisblack", "metadata": metadata}


def read_mosaic(directory):
    tiles = read_tiles(directory)
    xs, ys = sorted({x for x, _ in tiles}), sorted({y for _, y in tiles})
    return np.vstack([np.hstack([tiles[x, y] for x in xs]) for y in ys]).astype(int)


def tile_slides(directory, *flags):
    """Returns the standard error. The tiles of NAME.tif are in out/NAME."""
    # A directory of small TIFF files alone would be a directory of tiles.
    write_tiff(directory / "marker.svs", **APERIO_OPTIONS)
    output_flags = ("--out", directory / "out", "--size", TILE_SIZE)
    return run_unchecked("tiles", directory, *output_flags, *flags).stderr


RGB_TAG = {"patched_tags": {"PhotometricInterpretation": 2}}
# These must match tifffile.
LAYOUTS = {
    **{name: {"compression": name} for name in ("none", "lzw", "zlib", "zstd", "lzma", "webp")},
    **{f"jpeg2000-{code}": {"compression": code} for code in (33003, 33004, 33005, 34712)},
    **{
        f"planar-{name}": PLANAR_OPTIONS | {"compression": name}
        for name in ("lzw", "zstd", "jpeg", "jpeg2000")
    },
    "predictor": {"compression": "lzw", "predictor": True},
    "bigtiff": {"bigtiff": True, "byteorder": ">"},
    "jp2": {"compression": "jpeg2000", "compressionargs": {"codecformat": "jp2"}},
    "jpeg": JPEG_OPTIONS,
    "jpeg-rgb": RGB_JPEG_OPTIONS,
    "jpeg-rgb-tag": JPEG_OPTIONS | RGB_TAG,
    "jpeg-444-rgb-tag": JPEG_OPTIONS | RGB_TAG | {"subsampling": (1, 1)},
    "generic-jpeg-rgb-tag": JPEG_OPTIONS | RGB_TAG | RESOLUTION_TAGS | {"ome": False},
    "generic-jpeg2000": RESOLUTION_TAGS | {"ome": False, "compression": 33005},
    "generic-zstd": RESOLUTION_TAGS | {"ome": False, "compression": "zstd"},
    "aperio-jpeg-rgb-tag": JPEG_OPTIONS | RGB_TAG | APERIO_OPTIONS,
    "aperio-jpeg-rgb": RGB_JPEG_OPTIONS | APERIO_OPTIONS,
    "strips": {"tile": None, "rowsperstrip": 32},
    "strips-planar": PLANAR_OPTIONS | {"tile": None, "rowsperstrip": 32},
    "strips-jpeg-rgb-tag": JPEG_OPTIONS | RGB_TAG | {"tile": None, "rowsperstrip": 32},
}
# tifffile returns the stored samples of these, so they must match PIXELS instead.
CONVERTED_LAYOUTS = {
    "uint16": {"pixels": PIXELS * np.uint16(257), "byteorder": ">"},
    "uint16-jpeg2000": {"pixels": PIXELS * np.uint16(257), "compression": 33005},
    "uint12": {"pixels": PIXELS * np.uint16(16), "metadata": {"SignificantBits": 12}},
    "alpha": {"pixels": np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)])},
    "focal-planes": {"pixels": np.stack([PIXELS, ~PIXELS]), "metadata": {"axes": "ZYXS"}},
    "named-channels": create_channel_options(PLANES[::-1], Name=["Blue", "Green", "Red"]),
    "coloured-channels": create_channel_options(PLANES, Color=[-16776961, 16711935, 65535]),
    "aperio-ycbcr": {
        "pixels": YCBCR_PIXELS,
        "compression": 33003,
        "compressionargs": {"mct": False},
    },
    "libvips-ycbcr": RESOLUTION_TAGS
    | {
        "pixels": YCBCR_PIXELS,
        "ome": False,
        "compression": 33004,
        "software": False,
        "extratags": [(274, "H", 1, 1)],  # Orientation.
    },
}
# Each of these means 0.25 micrometres per pixel.
PHYSICAL_SIZES = {"µm": 0.25, "nm": 250, "mm": 2.5e-4, "cm": 2.5e-5, "m": 2.5e-7, "Å": 2500}


@pytest.fixture(scope="module")
def layouts_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("layouts")
    for name, options in (LAYOUTS | CONVERTED_LAYOUTS).items():
        write_tiff(directory / f"{name}.tif", **options)
    for size_index, (unit, size) in enumerate(PHYSICAL_SIZES.items()):
        metadata = {f"PhysicalSize{axis}": size for axis in "XY"}
        metadata |= {f"PhysicalSize{axis}Unit": unit for axis in "XY"}
        # The OME-XML takes precedence over the tags.
        write_tiff(directory / f"unit-{size_index}.tif", metadata=metadata, **RESOLUTION_TAGS)
    write_tiff(directory / "nearly-square.tif", metadata={"PhysicalSizeY": 0.50025})
    chunks = [PIXELS[:64, :64], None, None, PIXELS[:64, :64]]
    sparse_options = {"shape": (128, 128, 3), "dtype": np.uint8, "tile": (64, 64)}
    write_tiff(directory / "sparse-ome.tif", iter(chunks), **sparse_options)
    sparse_options |= RESOLUTION_TAGS | {"ome": False}
    write_tiff(directory / "sparse-generic.tif", iter(chunks), **sparse_options)
    assert "error" not in tile_slides(directory, "--min-tissue", 0)
    return directory


class TestLayouts:
    @pytest.mark.parametrize("name", LAYOUTS)
    def test_pixels_match_tifffile(self, layouts_directory, name):
        expected = tifffile.imread(layouts_directory / f"{name}.tif", key=0)
        if "planar" in name:
            expected = expected.transpose(1, 2, 0)
        assert np.abs(expected - PIXELS.astype(int)).mean() < 3
        actual = read_mosaic(layouts_directory / "out" / name)
        np.testing.assert_allclose(actual, expected[:128, :192], atol=2 if "jpeg" in name else 0)

    @pytest.mark.parametrize("name", [*CONVERTED_LAYOUTS, "nearly-square"])
    def test_samples_are_converted_to_rgb(self, layouts_directory, name):
        actual = read_mosaic(layouts_directory / "out" / name)
        tolerance = 3 if "ycbcr" in name else 1 if name == "uint12" else 0
        np.testing.assert_allclose(actual, PIXELS[:128, :192], atol=tolerance)

    @pytest.mark.parametrize("size_index", range(len(PHYSICAL_SIZES)))
    def test_physical_size_units_are_converted(self, layouts_directory, size_index):
        expected = np.asarray(Image.fromarray(PIXELS[:128, :128]).reduce(2))
        actual = read_mosaic(layouts_directory / f"out/unit-{size_index}")
        np.testing.assert_allclose(actual, expected, atol=1)

    @pytest.mark.parametrize("name", ["sparse-ome", "sparse-generic"])
    def test_missing_tiles_are_white(self, layouts_directory, name):
        expected = np.full((128, 128, 3), 255)
        expected[:64, :64] = expected[64:, 64:] = PIXELS[:64, :64]
        np.testing.assert_array_equal(read_mosaic(layouts_directory / "out" / name), expected)


def test_random_pyramids_are_read_from_the_matching_level(tmp_path):
    """Each level has unrelated pixels, and the pyramid follows a label image."""
    rng, expected_levels = np.random.default_rng(0), []
    for index in range(12):
        height, width = 4 * rng.integers(TILE_SIZE, 3 * TILE_SIZE, 2)
        shapes = [(height // factor, width // factor, 3) for factor in (1, 2, 4)]
        levels = [rng.integers(0, 256, shape, np.uint8) for shape in shapes]
        level_index, is_planar = rng.integers(3), rng.random() < 0.5
        options = {"photometric": "rgb", "planarconfig": "separate" if is_planar else "contig"}
        options |= {"tile": tuple(16 * rng.integers(1, 9, 2)), "compression": "zstd"}
        stored_levels = [level.transpose(2, 0, 1) if is_planar else level for level in levels]
        metadata = {f"PhysicalSize{axis}": 0.5 / 2.0**level_index for axis in "XY"}
        with tifffile.TiffWriter(tmp_path / f"{index}.tif", ome=True) as file:
            file.write(PIXELS, metadata={"Name": "label"})
            file.write(stored_levels[0], subifds=2, metadata=metadata, **options)
            file.write(stored_levels[1], subfiletype=1, **options)
            file.write(stored_levels[2], subfiletype=1, **options | {"tile": None})
        expected_levels.append(levels[level_index])
    tile_slides(tmp_path, "--min-tissue", 0)
    for index, level in enumerate(expected_levels):
        height, width = np.array(level.shape[:2]) // TILE_SIZE * TILE_SIZE
        actual = read_mosaic(tmp_path / "out" / str(index))
        np.testing.assert_array_equal(actual, level[:height, :width])


def test_reduced_jpeg2000_levels_of_libvips_are_ignored(tmp_path):
    """libvips converts the pixels of level 1 to YCbCr twice."""
    options = {"tile": (64, 64), "photometric": "rgb", "compression": 33004, "metadata": None}
    options |= {"software": False, "extratags": [(274, "H", 1, 1)]}
    with tifffile.TiffWriter(tmp_path / "slide.tif") as file:
        file.write(YCBCR_PIXELS, **options)
        level = Image.fromarray(YCBCR_PIXELS).reduce(2).convert("YCbCr")
        file.write(np.asarray(level), subfiletype=1, **options)
    tile_slides(tmp_path, "--min-tissue", 0, "--slide-mpp", 0.25)
    expected = np.asarray(Image.fromarray(PIXELS[:128, :128]).reduce(2))
    np.testing.assert_allclose(read_mosaic(tmp_path / "out/slide"), expected, atol=3)


def test_unreadable_slides_are_rejected_with_their_cause(tmp_path):
    fluorescence = create_channel_options(PLANES, Name=["DAPI", "FITC", "Cy5"])
    cases = {
        "fluorescence": (fluorescence, "3 channels (DAPI, FITC, Cy5) that are not declared as RGB"),
        "anonymous": (create_channel_options(PLANES), "vips bandjoin"),
        "greyscale": ({"pixels": PLANES[0], "photometric": "minisblack"}, "--min-tissue 0"),
        "dark": ({"pixels": PIXELS // np.uint16(8)}, "is almost black"),
        "float": ({"pixels": np.float32(PIXELS)}, "got 32 bits"),
        "jpegxl": ({"compression": "jpegxl"}, "compression 50002 is not supported"),
        "non-square": ({"metadata": {"PhysicalSizeX": 0.25}}, "0.25 micrometres in x and 0.5 in y"),
        "non-square-tags": (
            RESOLUTION_TAGS | {"ome": False, "resolution": (40_000, 20_000)},
            "0.25 micrometres in x and 0.5 in y",
        ),
        "pixel-unit": ({"metadata": {"PhysicalSizeXUnit": "pixel"}}, "has no resolution metadata"),
    }
    for name, (options, _) in cases.items():
        write_tiff(tmp_path / f"{name}.tif", **options)
    expected_errors = {name: expected_error for name, (_, expected_error) in cases.items()}

    for compression in ("jpeg", "jpeg2000", "zlib"):
        path = tmp_path / f"corrupt-{compression}.tif"
        write_tiff(path, compression=compression)
        with tifffile.TiffFile(path, mode="r+") as file:
            tag = file.pages[0].tags["TileByteCounts"]
            tag.overwrite([byte_count * 3 // 4 for byte_count in tag.value])
        expected_errors[path.stem] = "cannot decode the pixels at (0, 0) of level 0"
    with tifffile.TiffWriter(tmp_path / "two-scans.tif", ome=True) as file:
        for _ in range(2):
            file.write(PIXELS, tile=(64, 64), metadata=HALF_MICROMETRE)
    expected_errors["two-scans"] = "must hold one scanned image; got 2"

    lines = tile_slides(tmp_path).splitlines()
    for name, expected_error in expected_errors.items():
        assert any(f"/{name}.tif: " in line and expected_error in line for line in lines), name
        assert not read_tiles(tmp_path / "out" / name)


def test_slide_mpp_replaces_implausible_resolution_in_a_directory(tmp_path):
    sizes = (0.0005, 352.778, 1000)
    for size in sizes:
        metadata = {"PhysicalSizeX": size, "PhysicalSizeY": size}
        write_tiff(tmp_path / f"{size}.tif", metadata=metadata)
    errors = tile_slides(tmp_path, "--min-tissue", 0)
    tile_slides(tmp_path, "--min-tissue", 0, "--slide-mpp", 0.5)
    for size in sizes:
        assert f"resolution of {size} micrometres per pixel; specify it with --slide-mpp" in errors
        np.testing.assert_array_equal(read_mosaic(tmp_path / f"out/{size}"), PIXELS[:128, :192])


def test_tile_with_undeclared_ycbcr_is_decoded_like_a_slide(tmp_path):
    write_tiff(tmp_path / "tile.tif", **LAYOUTS["jpeg-444-rgb-tag"])
    flags = ("--view", "original", "--out", tmp_path / "out.png")
    run_program("stylize", tmp_path / "tile.tif", *flags)
    expected = tifffile.imread(tmp_path / "tile.tif").astype(int)
    np.testing.assert_allclose(np.asarray(Image.open(tmp_path / "out.png")), expected, atol=2)


def write_dicom(path, frame, transfer_syntax, photometric, side=TILE_SIZE, spacing=(5e-4, 5e-4)):
    """Writes a level of one frame. `spacing` is in millimetres."""
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    measures, functional_groups = pydicom.Dataset(), pydicom.Dataset()
    measures.PixelSpacing = list(spacing)
    functional_groups.PixelMeasuresSequence = [measures]
    dataset.update(
        {
            "SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage,
            "SOPInstanceUID": f"1.2.3.{side}",
            "SeriesInstanceUID": "1.2.3",
            "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            "DimensionOrganizationType": "TILED_FULL",
            "SharedFunctionalGroupsSequence": [functional_groups],
            "PhotometricInterpretation": photometric,
            **dict.fromkeys(("Rows", "Columns"), side),
            **dict.fromkeys(("TotalPixelMatrixRows", "TotalPixelMatrixColumns"), side),
            **{"SamplesPerPixel": 3, "PlanarConfiguration": 0, "NumberOfFrames": 1},
            **{"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7, "PixelRepresentation": 0},
        }
    )
    is_compressed = transfer_syntax.is_compressed
    dataset.PixelData = pydicom.encaps.encapsulate([frame]) if is_compressed else frame
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def encode_jpeg(pixels, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=98, **options)
    return buffer.getvalue()


def encode_jpeg2000(pixels, **options):
    return imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", **options)


def test_dicom_colours_match_the_encoded_pixels(tmp_path):
    pixels, uid = PIXELS[:TILE_SIZE, :TILE_SIZE].copy(), pydicom.uid
    ycbcr_pixels = YCBCR_PIXELS[:TILE_SIZE, :TILE_SIZE].copy()
    cases = {
        "native": (pixels.tobytes(), uid.ExplicitVRLittleEndian, "RGB"),
        "jpeg": (encode_jpeg(pixels, subsampling=1), uid.JPEGBaseline8Bit, "YBR_FULL_422"),
        "jpeg-rgb": (encode_jpeg(pixels, keep_rgb=True), uid.JPEGBaseline8Bit, "RGB"),
        "jpeg-undeclared-ycbcr": (encode_jpeg(pixels), uid.JPEGBaseline8Bit, "RGB"),
        "rct": (encode_jpeg2000(pixels), uid.JPEG2000Lossless, "YBR_RCT"),
        "ict": (encode_jpeg2000(pixels, reversible=False), uid.JPEG2000, "YBR_ICT"),
        "ict-from-aperio": (encode_jpeg2000(ycbcr_pixels, mct=False), uid.JPEG2000, "YBR_ICT"),
        "jpeg2000-rgb": (encode_jpeg2000(pixels, mct=False), uid.JPEG2000, "RGB"),
    }
    for name, arguments in cases.items():
        write_dicom(tmp_path / name / "level.dcm", *arguments)
    # Only the level that is read has the wrong tag.
    base_frame = encode_jpeg(PIXELS[:128, :128].copy(), keep_rgb=True)
    write_dicom(tmp_path / "mixed/0.dcm", base_frame, uid.JPEGBaseline8Bit, "RGB", 128, [25e-5] * 2)
    write_dicom(tmp_path / "mixed/1.dcm", *cases["jpeg-undeclared-ycbcr"])
    write_dicom(tmp_path / "non-square/level.dcm", *cases["native"], spacing=(5e-4, 25e-5))
    write_dicom(tmp_path / "ybr/level.dcm", pixels.tobytes(), cases["native"][1], "YBR_FULL")

    flags = ("--out", tmp_path / "out", "--size", TILE_SIZE, "--min-tissue", 0)
    errors = run_expecting_failure("tiles", tmp_path, *flags)
    for name in (*cases, "mixed"):
        assert np.abs(read_mosaic(tmp_path / "out" / name) - pixels).mean() < 1.5, name
    assert "non-square: records non-square pixels of 0.25 micrometres in x and 0.5 in y" in errors
    assert "level.dcm: Unsupported photometric interpretation YBR_FULL" in errors
