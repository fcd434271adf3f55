import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.conftest import reference
from wmaudit import InputError
from wmaudit.video.scenes import Format, files, sprites

SMALL = Format(8, 64, 64)
PATH = [[20 + 4 * frame, 16.5] for frame in range(8)]
ROWS = "\n".join(f"{x},{y},16,8" for x, y in PATH)
CLEAN = f"x,y,width,height\n{ROWS}\n"
ARRAY = np.array([[[12, 12.5], [28, 20.5], *PATH]])


def scene_from(folder, name, content):
    Image.new("RGB", (128, 32), "red").save(folder / "scene.png")
    if isinstance(content, np.ndarray):
        np.save(folder / name, content)
    else:
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (source,) = files.find(folder)
    return files.read(source, SMALL)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("traj.npy", ARRAY),
        ("p.json", json.dumps({"objects": [{"box": [12, 12.5, 28, 20.5], "path": PATH}]})),
        ("p.JSON", json.dumps({"Box": [[12, 12.5], [28, 20.5]], "PATH": PATH}).encode("utf-16")),
        ("p.csv", CLEAN),
        ("p.csv", CLEAN.replace(",", ";").replace(".", ",")),
        ("p.tsv", CLEAN.replace(",", "\t").upper()),
        ("p.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n\r\n").replace(",", " , ")),
        ("p.csv", f"Chemin d'été, 2026\n,,,\n{CLEAN},,,\n".encode("cp1252")),
        ("p.csv", "frame,x,y,width,height\n8,48,16.5\n1,20,16.5,16,8"),
    ],
)
def test_every_way_of_writing_a_path_gives_the_same_scene(tmp_path, name, content):
    scene = scene_from(tmp_path, name, content)
    assert scene.sizes.tolist() == [[8, 16]]
    assert scene.paths.tolist() == [[[10 + 2 * frame, 33] for frame in range(8)]]


def test_several_objects_and_a_path_that_is_longer_than_the_video(tmp_path):
    text = "object,frame,x,y,width,height\na,0,20,9,4,4\nb,0,60,9,8,8\na,70,90,9\nB,70,60,16"
    scene = scene_from(tmp_path, "p.csv", text)
    assert scene.paths[0, :, 0].tolist() == list(range(10, 50, 5))
    assert scene.paths[1, :, 1].tolist() == list(range(18, 34, 2))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("traj.npy", ARRAY[0], r"shape \(10, 2\)"),
        ("traj.npy", ARRAY[:, :5], "too few frames: 3"),
        ("traj.npy", ARRAY + 500, "outside the 128×32 frame"),
        ("traj.npy", np.where(ARRAY == 32, np.nan, ARRAY), "NaN"),
        ("traj.npy", ARRAY / 128, "under a pixel"),
        ("traj.npy", ARRAY.astype(object), "object"),
        ("traj.npy", b"text", "not a NumPy"),
        ("p.csv", CLEAN.replace("32,", "3 2,"), "line 5 has '3 2' for x"),
        ("p.csv", CLEAN.replace(".", ","), "line 2 has more cells"),
        ("p.csv", "object,x,y,width,height\nbal,9,9,4,4\nball,9,9", "'bal' has too few frames"),
        ("p.csv", ROWS, "no header"),
        ("p.csv", "frame,x,y,width,height\n0,9,9,4,4\n0,9,9,4,4", "column named object"),
        ("p.csv", "id,x,y,width,height\n1,9,9,4,4\n2,9,9,4,4", "column 'id'"),
        (
            "p.csv",
            "object,frame,x,y,width,height\na,0,9,9,4,4\na,7,9,9\nb,2,9,9,4,4\nb,9,9,9",
            "'b' starts",
        ),
        ("traj.npy", b"\x93NUMPY\x01\x00\x08\x00{'a': (1,", "cannot be parsed"),
        ("p.json", '{"box": [1, 2, 3], "path": []}', "wrong shape"),
        ("p.json", "[" * 100_000, "cannot be parsed"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_path_names_its_file_and_the_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        scene_from(tmp_path, name, content)


@given(st.integers(0, len(CLEAN) - 1), st.text('0123456789,;.-"\n\x00 einfa', max_size=4))
def test_a_mistyped_path_is_a_sound_scene_or_bad_input(tmp_path_factory, place, typed):
    try:
        scene = scene_from(
            tmp_path_factory.mktemp("s"), "p.csv", CLEAN[:place] + typed + CLEAN[place + 1 :]
        )
    except InputError:
        return
    assert scene.paths.shape == (1, 8, 2)
    assert np.isfinite(scene.paths).all()


def test_images_as_people_save_them(tmp_path):
    grey = np.arange(0, 240, 10, np.uint8).reshape(4, 6)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(grey.astype("f") / 255).save(tmp_path / "float.tif")
    for file in tmp_path.iterdir():
        assert np.array_equal(files.read_image(file), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    ("image", "form", "cause"),
    [
        (Image.new("RGB", (8, 8)), "EPS", "cannot be read"),
        (Image.new("I", (8, 8), 200), "TIFF", "from 200 to 200"),
        (Image.new("F", (8, 8), 200), "TIFF", "from 200 to 200"),
        (Image.new("1", (20_000, 8)), "PNG", "over the limit"),
    ],
)
def test_an_image_that_would_be_misread_or_run_is_refused(tmp_path, image, form, cause):
    image.save(tmp_path / "a.png", form)
    with pytest.raises(InputError, match=cause):
        files.read_image(tmp_path / "a.png")


def test_a_prompt_is_read_whole_or_refused(tmp_path):
    (tmp_path / "Prompt.txt").write_text("a café\r\n", "utf-8-sig")
    assert scene_from(tmp_path, "p.csv", CLEAN).prompt == "a café"
    (tmp_path / "Prompt.txt").write_text("a café", "utf-16")
    with pytest.raises(InputError, match="UTF-8"):
        scene_from(tmp_path, "p.csv", CLEAN)


def test_the_sg_i2v_examples_have_the_boxes_and_paths_of_their_files():
    sources = files.find(reference("sg-i2v-examples"))
    assert sources == sorted(sources, key=lambda source: int(source.name))
    for source in sources:
        raw, scene = np.load(source.path), files.read(source, Format(14, 1024, 576))
        raw = raw * [1024, 576] / Image.open(source.image).size
        corners = scene.paths - scene.sizes[:, None] / 2
        np.testing.assert_allclose(scene.sizes, raw[:, 1] - raw[:, 0], atol=1e-3)
        np.testing.assert_allclose(corners, raw[:, :1] + raw[:, 2:16] - raw[:, 2:3], atol=1e-3)


@given(st.integers(0, 2**62))
def test_sprites_stay_in_the_frame(seed):
    scene, video = sprites.clip(seed)
    assert 1 <= len(scene.paths) <= 3
    assert (np.abs(scene.paths - 32) + scene.sizes[:, None] / 2 <= 32.001).all()
    assert np.array_equal(video[0], scene.image)
