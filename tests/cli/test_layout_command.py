import json
import os
from xml.etree import ElementTree

import pytest
from graphs import texeltwin

from texeltwin.cli.parsing import layout_options, parse_integers
from texeltwin.reference import Error, Options


@pytest.mark.parametrize(
    "text",
    [
        "2,5,3,3",
        "2x5x3x3",
        "2 x 5 x 3 x 3",
        "[2, 5, 3, 3]",
        "(2, 5, 3, 3,)",
        "torch.Size([2, 5, 3, 3])",
        " 2 5 3 3",
    ],
)
def test_shapes_as_people_type_them(text):
    assert parse_integers(text) == (2, 5, 3, 3)


@pytest.mark.parametrize("text", ["2,,3", "2.5,3", "N,3", "2;3", "9" * 30])
def test_other_text_is_refused(text):
    with pytest.raises(Error, match="whole numbers"):
        parse_integers(text)


def facts(tmp_path, *arguments):
    no_driver = os.environ | {"VK_ICD_FILENAMES": "none.json"}
    done = texeltwin("layout", *arguments, "--json", tmp_path / "facts.json", env=no_driver)
    assert done.returncode == 0, done.stderr
    return json.loads((tmp_path / "facts.json").read_text())


def test_where_and_what(tmp_path):
    answer = facts(tmp_path, "2,5,3,3", "--element", "1,4,2,0", "--texel", "0,2,3")
    assert answer["image_extents"] == [3, 3, 4]
    assert answer["position"] == [0, 2, 3, 0]
    assert answer["elements"] == [[1, 4, 2, 0], None, None, None]


def test_a_transposed_buffer(tmp_path):
    answer = facts(
        tmp_path,
        "2,9,3",
        "--storage",
        "buffer",
        "--packed",
        "height",
        "--transpose",
        "1,2",
        "--transpose",
        "0,2",
    )
    assert (answer["sizes"], answer["strides"]) == ([9, 3, 2], [1, 9, 27])


def test_a_prepacked_weight(tmp_path):
    answer = facts(
        tmp_path,
        "2,6,3,3",
        "--prepack",
        "sliding_window",
        "--element",
        "1,4,0,1",
        "--texel",
        "16,0",
    )
    assert answer["position"] == [16, 0, 0, 1]
    assert answer["elements"] == [[0, 4, 0, 1], [1, 4, 0, 1], None, None]


def test_the_pictures_show_every_element(tmp_path):
    done = texeltwin("layout", "5,2", "--packed", "height", "--svg", tmp_path / "a.svg")
    labels = {f"{row},{column}" for row in range(5) for column in range(2)}
    assert all(label in done.stdout for label in labels)
    assert labels <= {
        text.text for text in ElementTree.parse(tmp_path / "a.svg").findall("{*}text")
    }
    assert "only part" in texeltwin("layout", "64,512,224,224").stdout


def test_a_position_can_be_asked_about_as_it_was_printed(tmp_path):
    assert facts(tmp_path, "2,5,3,3", "--texel", "(0, 2, 2, 3)")["elements"] == [[1, 3, 2, 0]]


@pytest.mark.parametrize(
    ("storage", "packed"),
    [
        ("Texture-3D", "W"),
        ("kTexture3D", "kWidthPacked"),
        ("TEXTURE_3D", "TENSOR_WIDTH_PACKED"),
        ("texture3d", "0"),
    ],
)
def test_layouts_as_people_spell_them(storage, packed):
    assert layout_options(storage, packed) == Options("texture_3d", 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("2,5,3,3 --texel 9,9,9", "texel (9, 9, 9) is outside the image extents (3, 3, 4)"),
        ("2,5,3,3 --texel 0,0,0,4", "a lane is"),
        ("2,5,3,3 --storage texture", "--storage must be one of"),
        ("2,5,3,3 --groups 2", "needs --prepack"),
        ("8,3,3,3 --prepack rows --storage buffer", "leave out"),
        ("1,64,224,224 --svg a.svg", "up to 65536"),
    ],
)
def test_bad_usage_prints_only_its_cause(arguments, message, tmp_path):
    done = texeltwin("layout", *arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
