"""Every flag of a command takes effect or is rejected."""

import pytest
from images import write_images
from program import run_expecting_failure

STYLIZE = "stylize tiles --out out"
EXTRACT = "extract tiles --encoder missing.pt2 --out out"


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        (f"{STYLIZE} --view stain --alpha 0.3 --content-size 64", "--alpha, --content-size apply"),
        (f"{STYLIZE} --reference tiles/00.png", "--reference applies only to the views 'macenko'"),
        (f"{STYLIZE} --view macenko --epoch 1", "--epoch applies only to a random view"),
        (f"{STYLIZE} --view hed --precision bf16", "--precision applies only to a model"),
        (f"{STYLIZE} --device cpu --gpu-memory 1GiB", "--gpu-memory applies only to a GPU"),
        (f"{STYLIZE} --size 64", "--size applies only to a slide"),
        (f"{STYLIZE} --retry-for 1", "--retry-for requires --server"),
        (f"{STYLIZE} --style ", "--style must not be empty"),
        (f"{EXTRACT} --views hed --alpha 0.3", "--alpha applies only to the view 'style'"),
        (f"{EXTRACT} --mpp 1", "--mpp applies only to a slide"),
        ("serve --listen 127.0.0.1:0 --input-size 64", "--input-size requires --encoder"),
        ("bench --view hed --rows 10", "--rows applies only to a denoiser"),
        ("bench --view hed --via memory --connections 2", "--connections applies only"),
    ],
)
def test_inapplicable_flag_is_rejected(tmp_path, command, expected_error):
    write_images(tmp_path / "tiles", 2, 32)
    assert expected_error in run_expecting_failure(*command.split(" "), cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["tiles"]
