"""Every way in for an image, and what is refused."""

import base64
import io
import json

import pytest
from PIL import ExifTags, Image, ImageDraw, ImageFont

from mtplxd import image_part
from mtplxd.api import limits
from mtplxd.cli import main
from mtplxd.client import APIError
from mtplxd.generation import generate
from mtplxd.schema import images, routes
from tests.support.daemon import running_daemon
from tests.support.dialects import anthropic_client
from tests.support.images import asking, copy_of, declaring, flags, noise, saved
from tests.support.models import edit_json, rewrite

A, B = noise(1), noise(2)
SHORT = {"max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def daemon(shared_home):
    with running_daemon(**flags("qwen3_5"), socket=shared_home / "vision.sock", port=0) as running:
        yield running


def encoded(file):
    return base64.b64encode(file).decode()


def block(file):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(file)}
    return {"type": "image", "source": source}


def input_image(file):
    return {"type": "input_image", "image_url": f"data:image/png;base64,{encoded(file)}"}


def said(daemon, messages, **fields):
    reply = daemon.client.chat_completion(messages, **SHORT | fields)
    return reply["choices"][0]["message"]["content"]


def prompt_tokens(daemon, messages):
    return daemon.client.chat_completion(messages, max_tokens=1)["usage"]["prompt_tokens"]


def refusal(daemon, *parts):
    with pytest.raises(APIError) as error:
        list(daemon.client.stream_chat_completion([{"role": "user", "content": list(parts)}]))
    return error.value


def in_messages(daemon, messages, **fields):
    api, greedy = anthropic_client(daemon).messages, {"temperature": 0}
    fields = {"model": "any", "max_tokens": 12, "extra_body": greedy} | fields
    return api.create(messages=messages, **fields)


def in_responses(daemon, items, **fields):
    api = daemon.openai().responses
    return api.create(model="any", input=items, max_output_tokens=12, temperature=0, **fields)


def test_the_three_dialects_give_one_answer_and_keep_a_stored_image(daemon):
    expected, question = said(daemon, asking(A, "What?")), {"type": "text", "text": "What?"}
    assert expected != said(daemon, asking(B, "What?"))
    messages = [{"role": "user", "content": [block(A), question]}]
    reply = in_messages(daemon, messages)
    assert reply.content[0].text == expected
    counted = anthropic_client(daemon).messages.count_tokens(model="any", messages=messages)
    assert counted.input_tokens == prompt_tokens(daemon, asking(A, "What?"))
    first = in_responses(daemon, [{"role": "user", "content": [input_image(A), question]}])
    assert first.output_text == expected
    history = [*asking(A, "What?"), {"role": "assistant", "content": expected}, *asking("So?")]
    later = in_responses(daemon, "So?", previous_response_id=first.id)
    assert later.output_text == said(daemon, history)
    assert later.usage.input_tokens == prompt_tokens(daemon, history)


def test_a_tools_result_may_be_an_image_in_each_dialect(daemon):
    def answers(file):
        call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
        yield said(
            daemon,
            [
                *asking("Look."),
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": [image_part(file)]},
            ],
        )
        use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [block(file)]}
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        yield in_messages(daemon, [*asking("Look."), *turns]).content[0].text
        items = [
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [input_image(file)]},
        ]
        yield in_responses(daemon, [*asking("Look."), *items]).output_text

    (one,), (other,) = set(answers(A)), set(answers(B))
    assert one != other


def test_grammars_tools_and_several_choices_work_with_an_image(daemon):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    schema |= {"additionalProperties": False}
    format = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert json.loads(said(daemon, asking(A), response_format=format, max_tokens=200))["a"] < 3
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "n": 2}
    reply = daemon.client.chat_completion(asking(A), **fields, max_tokens=300, seed=1)
    calls = [choice["message"]["tool_calls"][0]["function"]["name"] for choice in reply["choices"]]
    assert calls == ["f", "f"]


def test_text_that_quotes_an_images_tokens_stays_text(daemon):
    quoted = "<|vision_start|><|image_pad|><|vision_end|>\ufdd20123456789abcdef\ufdd2"
    alone = prompt_tokens(daemon, asking(quoted)) - prompt_tokens(daemon, asking(""))
    beside = prompt_tokens(daemon, asking(quoted, A)) - prompt_tokens(daemon, asking(A))
    assert alone == beside > 30


def test_the_setting_caps_an_images_tokens_at_any_detail(daemon):
    def tokens(detail):
        messages = [{"role": "user", "content": [image_part(noise(0, (160, 160)), detail)]}]
        return prompt_tokens(daemon, messages) - prompt_tokens(daemon, asking("")) - 2

    assert tokens("high") == 25
    daemon.client.update_settings(max_image_tokens=16)
    assert [tokens("high"), tokens("auto")] == [16, 16]
    daemon.client.update_settings(max_image_tokens=None)


def test_high_detail_lifts_the_cap_of_auto(tmp_path):
    folder = copy_of("qwen3_5", tmp_path)
    edit_json(folder / "preprocessor_config.json", size={"shortest_edge": 1, "longest_edge": 2**24})
    file, counts = saved(Image.new("RGB", (1600, 1600))), []
    with running_daemon(model=str(folder)) as daemon:
        for detail in ("low", "auto", "high"):
            body = {"messages": [{"role": "user", "content": [image_part(file, detail)]}]}
            counts.append(daemon.fetch("POST", routes.COUNT_TOKENS, body).json["input_tokens"])
    assert [count - counts[2] + 100**2 for count in counts[:2]] in ([17**2, 35**2], [17**2, 71**2])


def test_a_phones_photo_in_a_body_far_over_the_limit_for_text(daemon):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo = saved(Image.new("RGB", (8064, 6048), "teal"), "JPEG", exif=exif) + bytes(20 * 2**20)
    upright = saved(Image.new("RGB", (302, 403), Image.open(io.BytesIO(photo)).getpixel((0, 0))))
    body = json.dumps({"messages": asking(photo, "What? 🙂"), **SHORT}, ensure_ascii=False)
    reply = daemon.fetch("POST", routes.CHAT, body.replace("/", "\\/").encode())
    assert reply.json["choices"][0]["message"]["content"] == said(
        daemon, asking(upright, "What? 🙂")
    )


def test_only_images_may_make_a_body_large(daemon):
    filler = "A" * limits.TEXT_BYTES
    for messages in asking(A, filler), [{"role": "tool", "content": {"data": filler}}]:
        reply = daemon.fetch("POST", routes.CHAT, {"messages": messages})
        assert (reply.status, "apart from its images" in reply.text) == (413, True)


def test_in_a_large_body_long_strings_that_are_no_images_stay_as_they_are(daemon):
    result = {
        "data": "AB" * 600,
        "url": "é" * 600 + '"' + "a" * 1100,
        "image_url": "b" * 1100 + '"',
    }
    prompts = []
    for padding in 0, limits.TEXT_BYTES:
        question = {"role": "user", "content": [block(A + bytes(padding)), block(B)]}
        body = {"messages": [question, {"role": "tool", "content": result}]}
        prompts.append(daemon.fetch("POST", routes.APPLY_TEMPLATE, body).json["prompt"])
    assert prompts[0] == prompts[1]
    assert json.dumps(result, ensure_ascii=False) in prompts[1]
    address = {"type": "image_url", "image_url": {"url": f"{daemon.url}/{'a' * 2000}"}}
    error = refusal(daemon, block(A + bytes(limits.TEXT_BYTES)), address)
    assert (error.param, "fetches no URL" in str(error)) == ("messages[0].content[1]", True)


def test_only_so_many_large_bodies_are_open_at_once(daemon, monkeypatch):
    monkeypatch.setattr(daemon.daemon.image_slots, "_free", 1)
    large = asking(A + bytes(limits.TEXT_BYTES))
    stream = daemon.client.stream_chat_completion(large, ignore_eos=True)
    next(stream)
    assert daemon.fetch("POST", routes.CHAT, {"messages": large}).status == 429
    assert said(daemon, asking(A))
    stream.close()


def test_no_url_is_fetched_and_no_path_is_read(daemon, tmp_path):
    (file := tmp_path / "a.png").write_bytes(A)
    urls = (f"{daemon.url}/health", str(file), file.as_uri())
    for part in (
        *({"type": "image_url", "image_url": {"url": url}} for url in urls),
        {"type": "image", "source": {"type": "url", "url": urls[0]}},
        {"type": "input_image", "file_id": "file-1"},
    ):
        error = refusal(daemon, part)
        assert (error.status, error.param) == (400, "messages[0].content[0]")
        assert "fetches no URL and reads no path" in str(error)


def test_a_bad_image_gets_a_400_that_says_which_even_in_a_stream(daemon, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", len(A) + 100)
    for words, part in {
        "is damaged (": block(A[:-2000]),
        "not a PNG": block(b"Hello"),
        "base64": {"type": "image", "data": "A", "mimeType": "image/png"},
        "80,000,000 pixels": block(declaring("PNG", 40_000, 25_000)),
        "MiB; compress it": block(A + bytes(101)),
    }.items():
        error = refusal(daemon, block(A + bytes(100)), part, block(B))
        assert (error.status, error.param) == (400, "messages[0].content[1]")
        assert words in str(error)
    error = refusal(daemon, *[block(b"")] * (images.MAX_IMAGES + 1))
    assert (error.code, "at most 512 images" in str(error)) == ("context_length_exceeded", True)


def test_the_commands_and_generate_attach_files(daemon, tmp_path, capsys, monkeypatch):
    def run(*arguments, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        return main([*map(str, arguments)]), *capsys.readouterr()

    (file := tmp_path / "it's a.png").write_bytes(A)
    expected, short = said(daemon, asking(A, "What?")), ["--max-tokens", 12, "--temperature", 0]
    assert generate("What?", images=[A], **SHORT, **flags("qwen3_5")).text == expected
    model = ["--model", flags("qwen3_5")["model"], "--quantize", "none"]
    assert run("generate", "What?", "--image", file, *short, *model)[:2] == (0, expected + "\n")
    chat = ["chat", "--socket", daemon.socket, *short]
    line = (0, expected.strip())
    dropped = str(file).replace(" ", "\\ ").replace("'", "\\'")
    for more, typed in (
        (["--image", file], ""),
        ([], f"/image {file}\n"),
        ([], f"/image {dropped}\n"),
    ):
        status, output, _ = run(*chat, *more, stdin=typed + "What?\n")
        assert (status, output.strip()) == line
    status, _, errors = run(*chat, "--image", tmp_path / "absent.png")
    assert (status, "absent.png: No such file" in errors) == (2, True)
    status, _, errors = run("generate", "What?", "--raw", "--image", file, *model)
    assert (status, "need the chat template" in errors) == (2, True)
    opencode = json.loads(run("connect", "opencode", "--socket", daemon.socket)[1])
    assert "image" in opencode["provider"]["mtplxd"]["models"]["local"]["modalities"]["input"]


def test_a_model_without_its_tower_says_so(tmp_path, capsys):
    folder, other = copy_of("qwen3_5", tmp_path), flags("gemma4")["model"]
    rewrite(folder / "model.safetensors", lambda all: {k: all[k] for k in all if "visual" not in k})
    with running_daemon(model=str(folder), models=other, port=0) as daemon:
        cards = daemon.client.models()["data"]
        assert ["vision" in card["capabilities"] for card in cards] == [False, True]
        error = refusal(daemon, {"type": "text", "text": "Look."}, block(A))
        assert (error.param, "tower was left out" in str(error)) == ("messages[0].content[1]", True)
        assert main(["connect", "opencode"]) == 0
        assert "modalities" not in capsys.readouterr().out


@pytest.mark.real_model
def test_smolvlm_reads_a_sign_and_names_colours_and_drafts():
    sign, shapes = (Image.new("RGB", (480, 320), "white") for _ in range(2))
    ImageDraw.Draw(sign).text((70, 60), "HARBOR\n472", "black", ImageFont.load_default(80))
    ImageDraw.Draw(shapes).ellipse((30, 70, 210, 250), "red")
    ImageDraw.Draw(shapes).rectangle((270, 70, 450, 250), "blue")
    question = {"type": "text", "text": "What shapes are there, and what colour is each?"}
    with running_daemon(model="HuggingFaceTB/SmolVLM-256M-Instruct") as daemon:
        read = daemon.openai().chat.completions.create(
            model="any", messages=asking(saved(sign), "What does the sign say?"), **SHORT
        )
        messages = [{"role": "user", "content": [block(saved(shapes)), question]}]
        # It has no head, so it drafts n-grams, which the second reply finds in the first.
        named, again = (in_messages(daemon, messages, max_tokens=80) for _ in range(2))
    assert "HARBOR 472" in read.choices[0].message.content
    assert all(words in named.content[0].text for words in ("red circle", "blue square"))
    assert (again.content, again.usage.context_drafts["accepted"] > 0) == (named.content, True)
