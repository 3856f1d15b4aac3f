"""Images as people store them."""

import base64
import io
import json

import datasets
import numpy as np
import pytest
from PIL import Image

from tests.support.plans import plan_for
from tests.support.vision import picture, write_chats
from trainyard.errors import Refused, RunFailed
from trainyard_plugins.data.custom import load_samples
from trainyard_plugins.data.images import decoding
from trainyard_plugins.data.images.processor import bounded

ANSWER = {"role": "assistant", "content": "A train."}
QUESTION = {"type": "text", "text": "What?"}


def encoded(image, form="PNG", **options):
    image.save(content := io.BytesIO(), form, **options)
    return content.getvalue()


PNG = encoded(picture(0))
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def with_parts(*parts):
    return {"messages": [{"role": "user", "content": [*parts, QUESTION]}, ANSWER]}


def asking(text):
    return {"messages": [{"role": "user", "content": text}, ANSWER]}


@pytest.fixture
def prepare(vision_model, tmp_path):
    (tmp_path / "a b.png").write_bytes(PNG)

    def plan(records, *more, family="llava"):
        (tmp_path / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        named = (
            [] if any(word.startswith(("data.path", "data.dataset")) for word in more) else [f"data.path={tmp_path}"]
        )
        return plan_for("model=hf", f"model.path={vision_model(family)}", "data=chat", *named, *more)

    return plan


def test_every_form_gives_the_same_data(prepare, tmp_path, tmp_path_factory):
    forms = [
        asking("<image>\nWhat?") | {"image": "a b.png"},
        asking("What?") | {"images": [str(tmp_path / "a b.png")]},
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A train."}],
            "image": URL,
        },
        {"question": "What?", "answer": "A train.", "image": base64.b64encode(PNG).decode()},
        with_parts({"type": "image", "text": None}) | {"images": [{"path": "a b.png", "bytes": None}]},
        with_parts({"type": "image", "image": f"file://{tmp_path}/a%20b.png"}),
        with_parts({"type": "image_url", "image_url": {"url": URL}}),
        with_parts({"type": "image", "source": {"type": "base64", "data": URL.partition(",")[2]}}),
        {"messages": [{"role": "user", "content": "What?", "images": ["a b.png"]}, ANSWER]},
    ]
    table = datasets.Dataset.from_list([asking("What?") | {"images": [{"bytes": PNG, "path": None}]}] * len(forms))
    table, stored = table.cast_column("images", datasets.List(datasets.Image())), tmp_path_factory.mktemp("stored")
    table.to_parquet(stored / "t.parquet")
    table.save_to_disk(stored / "folder")

    for number, form in enumerate(forms):
        (tmp_path / f"{number}.jsonl").write_text(json.dumps(form))

    plans = [
        prepare([], f"data.path={tmp_path}/?.jsonl"),
        *(prepare([], key) for key in (f"data.path={stored}/t.parquet", f"data.dataset={stored}/folder")),
    ]

    assert [plan.data.images for plan in plans] == [len(forms)] * 3
    assert len({plan.data.digest for plan in plans}) == 1
    assert np.array_equal(load_samples(plans[1]).images_of(0)[0][0], picture(0))


def test_a_photo_is_turned_and_other_modes_keep_what_they_show():
    exif = Image.Exif()
    exif[0x0112] = 6
    ink = Image.new("RGBA", (2, 1))
    ink.putpixel((0, 0), (0, 0, 0, 255))
    deep = Image.fromarray(np.array([[0x4000, 0xFFFF]], np.uint16))

    assert np.array_equal(decoding.decode(encoded(picture(0), exif=exif)), np.rot90(picture(0), -1))
    assert np.array(decoding.decode(encoded(ink)))[0, :, 0].tolist() == [0, 255]
    assert np.array(decoding.decode(encoded(deep)))[0, :, 0].tolist() == [64, 255]
    assert decoding.decode(encoded(picture(0).convert("CMYK"), "JPEG")).mode == "RGB"


@pytest.mark.parametrize(
    ("record", "content", "cause"),
    [
        ({"image": "gone.png"}, None, "gone.png does not exist"),
        ({"image": "x.png"}, PNG[: len(PNG) // 2], "x.png is broken"),
        ({"image": "x.png"}, b"<html>Not found</html>", "is none of JPEG"),
        ({"image": "x.png"}, encoded(Image.new("1", (20000, 10000))), "more than 160,000,000 pixels"),
        ({"image": "x.png"}, encoded(picture(0), "GIF", save_all=True, append_images=[picture(1)]), "several frames"),
        ({"image": "http://127.0.0.1:9/a.png"}, None, "has a web address, and none is fetched"),
        ({"images": ["a b.png"] * 2}, None, r"2 image\(s\) beside the messages, and 1 mark"),
        ({}, None, "has <image>, and no image"),
        ({"video": "a.mp4"}, None, "holds 'video'"),
    ],
    ids=range(9),
)
def test_a_bad_image_is_refused_by_file_and_line(prepare, tmp_path, record, content, cause):
    (tmp_path / "x.png").write_bytes(content or b"")

    with pytest.raises(Refused, match=f"chats.jsonl:2: .*{cause}"):
        prepare([asking("What?") | {"image": "a b.png"}, asking("<image>What?") | record])


def test_an_image_that_goes_or_changes_after_preparation_is_noticed(vision_model, tmp_path):
    asked = ["model=hf", f"model.path={vision_model('llava')}", *write_chats(tmp_path, (1, 1))[1], "data.seq_len=192"]
    before = plan_for(*asked)

    picture(9).save(tmp_path / "1-0.png")
    with pytest.raises(RunFailed, match=r"chats.jsonl:2: the image .*1-0.png has changed"):
        load_samples(before).batch([0])
    assert plan_for(*asked).data.digest != before.data.digest
    (tmp_path / "1-0.png").unlink()
    with pytest.raises(Refused, match=r"chats.jsonl:2: the image .* does not exist"):
        plan_for(*asked)


def test_a_cut_never_falls_within_an_image(prepare):
    first = [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": "x" * 40}]
    second = [{"role": "user", "content": "?"}, ANSWER, {"role": "user", "content": "<image>"}, ANSWER]
    records = [{"messages": messages, "image": "a b.png"} for messages in (first, second)]

    plan = prepare(records, "data.seq_len=48", "data.overlong=cut")

    assert (plan.data.samples, plan.data.images) == (1, 1)


def test_an_image_after_the_last_answer_is_left_out_with_its_tokens(prepare):
    record = asking("<image>")
    record["messages"].append({"role": "user", "content": "<image>"})

    assert prepare([record | {"images": ["a b.png"] * 2}]).data.images == 1


def test_max_pixels_bounds_the_tokens_and_the_command_shows_them(prepare, tmp_path, vision_model, cli):
    picture(0).resize((160, 160)).save(tmp_path / "large.png")
    prepare([asking("What?") | {"image": "large.png"}])
    asked = ["data", "model=hf", f"model.path={vision_model('qwen3_vl')}", "data=chat", f"data.path={tmp_path}"]

    assert "<|image_pad|>*100<|vision_end|>What?" in cli(*asked)[1]
    shown = cli(*asked, "data.max_pixels=4096")[1]
    assert "<|image_pad|>*16<" in shown
    assert f"image 1: {tmp_path}/large.png" in shown


def test_a_processor_that_enlarges_or_tiles_is_bounded_by_its_own_settings():
    assert bounded({"size": {"longest_edge": 2048}}, 512**2) == {"size": {"longest_edge": 512}}
    assert bounded({"size": {"height": 448, "width": 448}, "max_patches": 12}, 700**2) == {"max_patches": 2}


def test_a_model_without_a_processor_is_named_with_the_record(tmp_path):
    table = datasets.Dataset.from_list([asking("What?") | {"image": URL}])
    table.to_parquet(tmp_path / "t.parquet")

    with pytest.raises(Refused, match=r"t.parquet: row 1: this record has an image.*Name a vision-language model"):
        plan_for("data=chat", f"data.path={tmp_path}/t.parquet")
