"""Files from strangers: damaged ones, and small ones that ask for much."""

import json
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import wmaudit
from tests.test_scenes import ARRAY, PATH, SMALL
from tests.test_sweep import TOY
from wmaudit import InputError, zoo
from wmaudit.core import config, pickles, store
from wmaudit.planning import patchfile
from wmaudit.video.scenes import files

STORED = Path(__file__).parent / "stored"
JSON_PATHS = {
    "typed": {"objects": [{"box": [12, 12, 28, 20], "path": PATH}]},
    "draganything": {"1": {"mask_name": "mask.bmp", "trajectory": PATH}},
    "anyi2v": {
        "bounding_box": [[9, 9, 99, 99]],
        "center_traj": [PATH],
        "query_point": [[[20, 20]]],
    },
}
values = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers(-(10**400), 10**400)
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
edits = st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=3)), min_size=1, max_size=3)


def edited(data, changes):
    for place, typed in changes:
        data = data[: place % len(data)] + typed + data[place % len(data) + 1 :]
    return data


def with_one_value_replaced(tree, draw):
    if not tree or not isinstance(tree, dict | list) or draw(st.integers(0, 5)) == 5:
        return draw(values)
    key, tree = (
        draw(st.sampled_from([*tree] if isinstance(tree, dict) else range(len(tree)))),
        tree.copy(),
    )
    tree[key] = with_one_value_replaced(tree[key], draw)
    return tree


def read_scene(file):
    Image.new("RGB", (128, 32)).save(file.with_suffix(".png"))
    Image.fromarray(np.pad(np.ones((16, 64), bool), 8)).save(file.with_name("mask.bmp"))
    scene = files.read(files.Source("a", file.with_suffix(".png"), file), SMALL)
    assert np.isfinite(scene.paths).all()
    assert (scene.sizes > 0).all()


@pytest.mark.parametrize("kind", JSON_PATHS)
@given(data=st.data())
def test_an_edited_json_path_is_a_sound_scene_or_bad_input(tmp_path_factory, kind, data):
    file = tmp_path_factory.mktemp("s") / "a.json"
    file.write_text(json.dumps(JSON_PATHS[kind]))
    read_scene(file)
    file.write_text(json.dumps(with_one_value_replaced(JSON_PATHS[kind], data.draw)))
    with suppress(InputError):
        read_scene(file)


@pytest.mark.parametrize(
    ("name", "write", "read"),
    [
        ("a.npy", lambda file: np.save(file, ARRAY), read_scene),
        ("a.npz", lambda file: store.write_arrays(file, {"a": ARRAY}), store.read_arrays),
        ("a.yaml", lambda file: file.write_text(TOY + "a: !!bool no"), config.read_settings),
        ("a.pkl", lambda file: file.write_bytes(pickle.dumps({"a": ARRAY})), pickles.read),
        ("a.png", lambda file: Image.new("LA", (4, 4)).save(file), files.read_image),
        ("a", lambda file: shutil.copy(min(STORED.rglob("*.safetensors")), file), patchfile.read),
    ],
)
@given(changes=edits)
def test_damage_is_only_ever_bad_input(tmp_path_factory, name, write, read, changes):
    file = tmp_path_factory.mktemp("d") / name
    write(file)
    read(file)
    file.write_bytes(edited(file.read_bytes(), changes))
    with suppress(InputError):
        read(file)


@given(data=st.data())
def test_edited_results_give_a_verdict_or_bad_input(tmp_path_factory, data):
    folder, stored = tmp_path_factory.mktemp("r"), min(STORED.rglob("results.json"))
    content = with_one_value_replaced(json.loads(stored.read_text()), data.draw)
    (folder / "results.json").write_text(json.dumps(content))
    with suppress(InputError):
        assert wmaudit.Report.open(folder).verdict


@given(st.recursive(values, lambda inner: st.tuples(inner, inner) | st.tuples()), st.integers(2, 5))
def test_the_check_on_nesting_passes_every_ordinary_pickle(tmp_path_factory, value, protocol):
    file = tmp_path_factory.mktemp("p") / "a"
    file.write_bytes(pickle.dumps([value, value], protocol))
    assert repr(pickles.read(file)) == repr([value, value])


CAPPED = """
import json, resource, sys
from pathlib import Path
import wmaudit.video.checkpoint
from wmaudit import InputError, load
from wmaudit.core.config import read_settings
from wmaudit.video.scenes import paths

used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 10**9,) * 2)
said = {}
for file in Path(sys.argv[1]).iterdir():
    try:
        {".yaml": read_settings, ".csv": paths.read}.get(file.suffix, load)(file)
    except ValueError as error:
        said[file.name] = str(error)
print(json.dumps(said))
"""
DEEP = b"})" + b"\x85" * 10**6 + b"Ns."
GREEDY = {
    "deep.pkl": (b"\x80\x04" + DEEP, "100 deep"),
    "deep.pt": (b"\x80\x02" + DEEP, "100 deep"),
    "wide.pkl": (b"\x80\x04}K\x01" + b"2\x86" * 60 + b"Ns.", "10,000,000 long"),
    "memo.pkl": (b"\x80\x04Nr\xff\xff\xff\x7f.", "10,000,000 objects"),
    "long.yaml": (b"a: &a " + b"x" * 10**5 + b"\nb: [" + b"*a," * 5000 + b"]", "written out"),
    "many.csv": (
        b"object,frame,x,y,width,height\n"
        + b"".join(b"%d,0,9,9,4,4\n%d,9999,9,9\n" % (n, n) for n in range(30_000)),
        "1 to 100",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads its own size from /proc")
def test_files_that_ask_for_much_are_refused_under_a_cap_on_memory(tmp_path):
    causes = {name: cause for name, (_, cause) in GREEDY.items()}
    for name, (content, _) in GREEDY.items():
        (tmp_path / name).write_bytes(content)
    for key, cause in {"layers_per_block": "limit of 32", "sample_size": "8 to 4096"}.items():
        file = shutil.copytree(zoo.weights("sgi2v-small"), tmp_path / key) / "unet/config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {key: 10**6}))
        causes[key] = cause
    line = [sys.executable, "-c", CAPPED, tmp_path]
    said = json.loads(subprocess.run(line, capture_output=True, check=True, timeout=300).stdout)
    assert {name: cause for name, cause in causes.items() if cause not in said.get(name, "")} == {}
