import re

from manual import inputs


def prepare(session):
    inputs.write_slide(session.directory / "slides/a.svs", tiles_per_side=1)


def check(session):
    listing = session.get_output("slideaug encoders uni_v2")
    assert re.search(r"^resnet50_trunc .* 1024 ", listing, re.MULTILINE)
    assert re.search(r"^features\W+1536$", listing, re.MULTILINE)
    session.run_shell("slideaug tiles slides/a.svs --size 256 --out tiles/")
    session.run_python("""
import h5py, numpy
from PIL import Image

pixels = torch.tensor(numpy.array(Image.open("tiles/a_x0_y0.png").resize((224, 224))))
expected_rows = model(pixels.permute(2, 0, 1)[None] / 127.5 - 1).detach()
numpy.testing.assert_allclose(h5py.File("bags/a.h5")["features"], expected_rows, atol=2e-3)
""")
