"""Which tokens a file of chats, pairs or text asks the model to learn."""

import json
from itertools import groupby

import pytest

from support.tiny_language_models import CONTEXT, TEMPLATE, add_tokenizer, genai_folder
from tynx_onnx._language.examples import Reader
from tynx_onnx._language.folder import Folder
from tynx_onnx._language.text import Tokenizer


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


@pytest.fixture
def read(tmp_path):
    """The examples as text, with what is learned in brackets."""

    def run(*records, template=TEMPLATE, max_length=None, name="data.jsonl", raw=None):
        tokenizer = Tokenizer(Folder(add_tokenizer(genai_folder(tmp_path), template)))
        (tmp_path / name).write_bytes(raw or "\n".join(map(json.dumps, records)).encode())
        shown = []
        for example in Reader(tokenizer, CONTEXT, max_length).read(tmp_path / name, None):
            text = ""
            for learned, run in groupby(zip(*example, strict=True), lambda pair: pair[1]):
                part = tokenizer._tokenizer.decode([t for t, _ in run], skip_special_tokens=False)
                text += f"[{part}]" if learned else part
            shown.append(text)
        return shown

    return run


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("Q", "é")},
        {"messages": chat("Q", "é", "unanswered"), "id": 7},
        {"messages": chat([{"type": "text", "text": "Q"}], "é")},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "é"}]},
        {"prompt": "Q", "completion": "é"},
        {"Prompt ": "Q", "Completion": "é", "messages": None},
        {"prompt": chat("Q"), "completion": chat("Q", "é")[1:]},
        {"instruction": "Q", "input": "", "output": "é"},
        {"prompt": "Q", "completion": "e\u0301"},
        {"question": "Q", "answer": "é"},
    ],
)
def test_the_usual_forms_mean_the_same(read, record):
    assert read(record) == ["<s>u:Q</s>\n<s>a:[é</s>]"]


def test_every_answer_is_learned_unless_its_weight_is_0(read):
    messages = chat("1", "A", "2", "B")
    assert read({"messages": messages}) == ["<s>u:1</s>\n<s>a:[A</s>]\n<s>u:2</s>\n<s>a:[B</s>]"]
    messages[1]["weight"] = 0
    assert read({"messages": messages}) == ["<s>u:1</s>\n<s>a:A</s>\n<s>u:2</s>\n<s>a:[B</s>]"]


def test_an_instruction_keeps_its_input_and_system_message(read):
    record = {"system": "S", "instruction": "Add", "input": "1 2", "output": 3}
    assert read(record) == ["<s>s:S</s>\n<s>u:Add\n\n1 2</s>\n<s>a:[3</s>]"]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each(read):
    template = (
        "{% for m in messages %}{{ '!' if loop.last and m.role != 'user' }}{{ m.content }};"
        "{% endfor %}"
    )
    record = {"messages": chat("1", "A", "2", "B")}
    assert read(record, template=template) == ["1;[!A;</s>]", "1;A;2;[!B;</s>]"]


def test_without_a_template_a_completion_follows_its_prompt(read):
    assert read({"prompt": "1+1=", "completion": "2"}, template=None) == ["1+1=[2</s>]"]


def test_text_is_learned_whole_in_windows(read):
    expected = ["a[bc]", "c[\nd]", "d[</s>]"]
    assert read({"text": "abc\nd"}, max_length=3) == expected
    assert read(raw="abc\r\nd\r\n\r\n".encode("utf-16"), name="notes.txt", max_length=3) == expected


def test_json_lines_saved_as_txt_are_not_taken_for_text(read):
    assert read({"text": "ab"}, name="data.jsonl.txt") == read({"text": "ab"}, name="data.txt")
    assert read({"text": "ab"}, name="data.txt") == ["a[b</s>]"]


def test_max_length_cuts_and_says_so(read):
    with pytest.warns(UserWarning, match="cut to 11 tokens: line 1"):
        assert read({"messages": chat("Q", "ABC")}, max_length=11) == ["<s>u:Q</s>\n<s>a:[AB]"]
    with pytest.raises(ValueError, match="line 1: expected some of the answer in its first 5"):
        read({"messages": chat("Q", "ABC")}, max_length=5)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("hello", "to be an object"),
        ({"prompt": "Q"}, r"got \['prompt'\]"),
        ({"prompt": "Q", "text": "T"}, 'expected "messages"'),
        ({"prompt": "Q", "completion": " "}, "an empty one"),
        ({"prompt": "Q", "completion": 1.5}, "text in quotes"),
        ({"prompt": "Q", "completion": "\ud83d"}, "half a character"),
        ({"prompt": "Q" * CONTEXT, "completion": "A"}, f"at most {CONTEXT} tokens"),
        ({"text": ""}, 'some "text"'),
        ({"messages": "Q"}, "a list of messages"),
        ({"messages": chat("Q")}, "an answer from the assistant"),
        ({"messages": chat("Q", "A")[1:]}, "a message before"),
        ({"messages": [{"role": "asistant", "content": "A"}]}, "message 1: .* got 'asistant'"),
        ({"messages": [{"role": "user", "contents": "A"}]}, 'message 1 to have a "content"'),
    ],
)
def test_a_bad_line_is_named(read, record, message):
    with pytest.raises(ValueError, match=f"line 2: .*{message}.*; also bad: line 4"):
        read({"text": "fine"}, record, {"text": "fine"}, {})


def test_other_files_are_refused(read):
    with pytest.raises(ValueError, match="is empty"):
        read(raw=b"\n")
    with pytest.raises(ValueError, match="JSON Lines or of plain text"):
        read(raw=b"prompt,completion\nQ,A", name="data.csv")
