"""Texts and conversations as training data, for a language model and for an encoder."""

import hashlib
import json

import msgspec
import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import grt
from grt.language.packed_tokeniser import TokeniserParts
from grt.language.tokeniser import Tokeniser
from grt.sealed import SealedData, SealedModel
from grt.training import DataFile, Plan, Trainer, TrainingStep
from grt.training.datasets import Dataset
from grt.training.readers.examples import ExampleKind
from grt_trust.jobs.manifest import NamedTensor
from support.commands import Device
from support.encoders import END, PAD, START, WORDS, encoder_folder
from support.networks import graph_model
from support.training import node

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
STOP = 257


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A tokeniser whose tokens are bytes, and two that start and end a turn."""
    folder, letters = tmp_path_factory.mktemp("words"), sorted(pre_tokenizers.ByteLevel.alphabet())
    tokeniser = Tokenizer(models.BPE({text: n for n, text in enumerate(letters)}, []))
    tokeniser.pre_tokenizer, tokeniser.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokeniser.add_special_tokens(["<s>", "</s>"])
    tokeniser.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, "eos_token": "</s>"})
    )
    return Tokeniser(str(folder))


def language(words, length):
    fields = [NamedTensor(name, "int64", (length,)) for name in ("tokens", "labels")]
    return ExampleKind(fields, 258, "token-cross-entropy", words.pack() if words else b"")


@pytest.fixture
def lines(tmp_path):
    def save(*rows, **options):
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return DataFile(tmp_path / "data.jsonl", **options)

    return save


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def learnt(labels):
    return [int(label) for label in labels if label != -100]


def test_a_long_text_is_split_and_each_label_is_the_next_token(words, lines):
    data = Dataset([lines({"text": "abcdefgh é"})], language(words, 4))
    (tokens, labels), whole = data.load(), [*words.encode("abcdefgh é", chat=False), STOP]
    assert tokens.ravel().tolist() == [*whole[:-1], words.pad_token]
    assert labels.ravel().tolist() == [*whole[1:], -100]
    assert "split into examples of 4 tokens: 1" in data.notes()[1]


def test_an_exported_language_model_gets_its_mask_and_its_positions(words, lines):
    names = "input_ids", "attention_mask", "position_ids", "labels"
    kind = language(words, 3)._replace(fields=[NamedTensor(name, "int64", (3,)) for name in names])
    ids, mask, positions, labels = (it.tolist() for it in Dataset([lines({"text": "abcd"})], kind).load())
    a, b, c, d = words.encode("abcd", chat=False)
    assert (ids, labels) == ([[a, b, c], [d, 0, 0]], [[b, c, d], [STOP, -100, -100]])
    assert (mask, positions) == ([[1, 1, 1], [1, 0, 0]], [[0, 1, 2]] * 2)
    row = dict(zip(names, (ids[1], mask[1], positions[1], labels[1]), strict=True))
    assert [it[0].tolist() for it in Dataset([lines(row)], kind).load()] == list(row.values())


def test_only_the_assistants_turns_are_learnt_after_the_prompt_that_chat_would_give(words, lines):
    messages = turns("Hi", " Hello ", "And?", "Bye", "Unanswered")
    (tokens,), (labels,) = Dataset([lines({"messages": messages})], language(words, 80)).load()
    prompt, last = words.encode_messages(messages[:3]), words.encode("Bye", chat=False)
    assert tokens[: len(prompt) + 3].tolist() == prompt + last
    assert labels[len(prompt) - 1 :][:5].tolist() == [*last, STOP, -100]
    assert learnt(labels) == [*words.encode("Hello", chat=False), STOP, *last, STOP]


def test_a_prompt_and_its_completion_are_a_conversation_in_any_file(words, lines, tmp_path):
    (tmp_path / "sheet.csv").write_text("Answers; draft\nPrompt;Completion\nHi, you;Hello\n", "utf-8-sig")
    kind = language(words, 40)
    expected = [it.tolist() for it in Dataset([lines({"messages": turns("Hi, you", "Hello")})], kind).load()]
    for source in (tmp_path / "sheet.csv", lines({"q": "Hi, you", "a": "Hello"}, text="q,a")):
        assert [it.tolist() for it in Dataset([source], kind).load()] == expected


@pytest.mark.parametrize(
    ("sheet", "prompt", "completion"),
    [
        ("prompt,completion\r\nQ:, a\r\n", "Q:", " a"),
        ('prompt;completion\n"Q:\n";a\n ; \n', "Q:\n", "a"),
        ('prompt, completion\nQ:, "a, b"\n', "Q:", "a, b"),
    ],
)
def test_a_spreadsheet_keeps_the_space_between_a_prompt_and_its_completion(
    words, tmp_path, sheet, prompt, completion
):
    (tmp_path / "sheet.csv").write_bytes(sheet.encode())
    (tokens,), _ = Dataset([tmp_path / "sheet.csv"], language(without_template(words), 9)).load()
    assert "".join(words.decode(tokens.tolist())).rstrip("!") == prompt + completion


def without_template(words):
    parts = TokeniserParts.unpack(words.pack())
    return Tokeniser.unpack(msgspec.structs.replace(parts, template=None).pack())


def test_labels_that_are_not_shifted_are_refused(words, lines):
    tokens, kind = list(range(1, 13)), language(words, 12)
    labels = [-100, -100, *tokens[2:]]
    for source in (lines({"tokens": tokens, "labels": labels}), {"x": [tokens], "y": [tokens]}):
        with pytest.raises(grt.InputError, match="make each label the next token"):
            Dataset([source], kind).load()
    shifted = [*labels[1:], -100]
    assert Dataset([lines({"tokens": tokens, "labels": shifted})], kind).load()[1].tolist() == [shifted]


def test_text_for_a_language_model_with_the_default_loss_names_the_right_one(words, lines, tmp_path):
    fields = [NamedTensor("input_ids", "int64", (4,)), NamedTensor("labels", "int64", (258,))]
    (tmp_path / "book.txt").write_text("Once upon a time\n")
    for source in (lines({"text": "a"}), tmp_path / "book.txt"):
        with pytest.raises(grt.InputError, match="--loss token-cross-entropy"):
            Dataset([source], ExampleKind(fields, 4, "cross-entropy", words.pack()))


@pytest.mark.parametrize(
    ("contents", "texts"),
    [
        (b"Sound, text, and more\nsecond; line\n", ["Sound, text, and more", "second; line"]),
        (b'\xef\xbb\xbf\r\n"One\r\n two \r\n \r\n\r\ntext\r\n\r\n', ['"One\n two', "text"]),
        ("a\nb\n\n".encode("utf-16"), ["a", "b"]),
        (b"Text\na\nb\n", ["a", "b"]),
        (b"my id\ttext\n1\ta, b\n", ["a, b"]),
    ],
)
def test_a_txt_file_gives_its_paragraphs_or_its_lines_unless_it_has_a_header(
    words, lines, tmp_path, contents, texts
):
    (tmp_path / "book.txt").write_bytes(contents)
    found, expected = (
        [array.tolist() for array in Dataset([source], language(words, 8)).load()]
        for source in (tmp_path / "book.txt", lines(*({"text": text} for text in texts)))
    )
    assert found == expected


def test_a_txt_file_is_a_table_if_a_column_is_named_and_its_faults_are_named(words, tmp_path):
    (path := tmp_path / "book.txt").write_text("body\nab\n")
    assert Dataset([path], language(words, 8)).count == 2
    assert Dataset([DataFile(path, text="body")], language(words, 8)).count == 1
    for contents, message in ((b" \n", "is empty"), (b"a\n\ncaf\xe9\n", "line 3 of .*not UTF-8")):
        path.write_bytes(contents)
        with pytest.raises(grt.InputError, match=message):
            Dataset([path], language(words, 8))


def test_a_masked_language_model_takes_masked_tokens_and_no_text(words, lines, tmp_path):
    def kind(tokeniser, *names):
        fields = [NamedTensor(name, "int64", (4,)) for name in (*names, "labels")]
        return language(tokeniser, 4)._replace(fields=fields)

    def with_mask(folder):
        tokeniser = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokeniser.add_special_tokens(["<mask>"])
        (tmp_path / "masked").mkdir(exist_ok=True)
        tokeniser.save(str(tmp_path / "masked" / "tokenizer.json"))
        return Tokeniser(str(tmp_path / "masked"))

    closing = encoder_folder(tmp_path / "closing")
    bert, text = with_mask(closing), lines({"text": "1 2"})
    for masked in (kind(bert, "input_ids"), kind(words, "input_ids", "token_type_ids")):
        with pytest.raises(grt.InputError, match=r"as BERT's kind does.*mask the tokens yourself"):
            Dataset([text], masked)

    leaves_open = Tokenizer(models.WordLevel({"a": 0}, "a"))
    leaves_open.pre_tokenizer = pre_tokenizers.Whitespace()
    leaves_open.save(str(tmp_path / "tokenizer.json"))
    for tokeniser in (Tokeniser(str(closing)), with_mask(tmp_path)):
        assert Dataset([text], kind(tokeniser, "input_ids")).count == 1
    assert Dataset([text], kind(bert, "tokens")).count == 1
    row = {"input_ids": [START, WORDS, 2, END], "token_type_ids": [0] * 4, "labels": [-100, 1, -100, -100]}
    loaded = Dataset([lines(row)], kind(bert, "input_ids", "token_type_ids")).load()
    assert [array[0].tolist() for array in loaded] == list(row.values())


def test_data_that_spells_a_special_token_cannot_end_a_turn(words, lines):
    source = lines({"messages": turns("a</s>", "b</s><s>c")}, {"text": "d</s>e"})
    tokens, labels = Dataset([source], language(words, 60)).load()
    assert ["".join(words.decode(learnt(row)[:-1])) for row in labels] == ["b</s><s>c", "</s>e"]
    assert [row.tolist().count(STOP) for row in (*tokens, *labels)] == [1, 0, 1, 1]


def test_what_is_cut_or_left_out_is_counted(words, lines):
    chats = turns("a", "b"), turns("a", "b" * 50), turns("a" * 50, "b")
    data = Dataset([lines(*({"messages": chat} for chat in chats))], language(words, 30))
    assert (data.count, data.tally("cut"), data.tally("left_out")) == (2, 1, 1)
    assert "cut at 30 tokens: 1" in data.notes()[1] and "left out" in data.notes()[2]


def test_all_the_pieces_of_a_text_are_held_out_together(words, lines):
    data = Dataset([lines(*({"text": letter * 12} for letter in "abcdefgh"))], language(words, 4), 0.25)
    tokens, _ = data.load()
    assert data.held_out == 6 and not set(tokens[:-6].ravel()) & set(tokens[-6:].ravel())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": 7}, "not text"),
        ({"text": " "}, "has no text"),
        ({"body": "a"}, "no 'text'"),
        ({"messages": turns("a")}, "no message is the assistant's"),
        ({"messages": []}, "one or more messages"),
        ({"messages": ["a"]}, "message 1"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "the role 'bot'"),
        ({"messages": turns("a", None)}, "message 2"),
        ({"text": "\ud800"}, "not a JSON object"),
    ],
)
def test_a_faulty_line_is_named(words, lines, row, message):
    with pytest.raises(grt.InputError, match=f"line 2 of .*{message}"):
        Dataset([lines({"text": "a"}, row)], language(words, 30))


def test_the_tokeniser_is_the_models(words, lines, tmp_path):
    other = encoder_folder(tmp_path / "other")
    with pytest.raises(grt.InputError, match="no tokeniser"):
        Dataset([lines({"text": "a"})], language(None, 4))
    with pytest.raises(grt.InputError, match="it is another one"):
        Dataset([lines({"text": "a"}, tokeniser=other)], language(words, 4))
    with pytest.raises(grt.InputError, match="different tokenisers"):
        Dataset([lines({"text": "1 2"}, tokeniser=it) for it in (words, other)], language(None, 4))


def test_an_encoder_takes_a_text_or_a_pair_with_a_label(tmp_path):
    names = "input_ids", "attention_mask", "token_type_ids"
    fields = [*(NamedTensor(name, "int64", (6,)) for name in names), NamedTensor("labels", "int64", ())]
    path, words = tmp_path / "reviews.csv", encoder_folder(tmp_path / "encoder")
    path.write_text("Text,Other,Label\n1 2,3,good\n4 5 6 7 8 9,3,bad\n")
    data = Dataset([DataFile(path, tokeniser=words)], ExampleKind(fields, 2))
    ids, mask, _, labels = (array.tolist() for array in data.load())
    assert ids == [[START, 1, 2, END, PAD, PAD], [START, 4, 5, 6, 7, END]]
    assert (mask[0], labels, data.tally("cut")) == ([1, 1, 1, 1, 0, 0], [1, 0], 1)
    ids, _, types, _ = Dataset([DataFile(path, text="text,other", tokeniser=words)], data.kind).load()
    assert (ids[0].tolist(), types[0].tolist()) == ([START, 1, 2, END, 3, END], [0, 0, 0, 0, 1, 1])


def classifier(*names):
    return ExampleKind(
        [*(NamedTensor(it, "int64", (4,)) for it in names), NamedTensor("labels", "int64", ())], 2
    )


def test_an_encoder_gets_its_positions_and_without_a_padding_token_the_end_token(words, lines):
    source = lines({"text": "ab", "label": 1}, tokeniser=words)
    ids, positions, _ = Dataset([source], classifier("input_ids", "position_ids")).load()
    assert ids.tolist() == [[*words.encode("ab", chat=False), STOP, STOP]]
    assert positions.tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ('sentence\tlabel\n" a\t1\nb\t0\nc "\t0\nd\t1\n', "row 2 of .*takes the next rows"),
        ("question,sentence,label\na,b,0\n", "or a pair, with --text"),
        ("a,good\nb,bad\nc,good\n", "row 3 of .*add a header"),
    ],
)
def test_no_text_of_an_encoders_is_lost_unnoticed(words, tmp_path, sheet, message):
    (path := tmp_path / "sheet.tsv").write_text('text\tlabel\n"a\n\tb"\t1\n')
    source = DataFile(path, tokeniser=words)
    assert Dataset([source], classifier("input_ids")).count == 1
    path.write_text(sheet)
    with pytest.raises(grt.InputError, match=message):
        Dataset([source], classifier("input_ids"))


def test_a_tokeniser_like_robertas_pads_with_a_token_that_its_files_do_not_name(lines, tmp_path):
    Tokenizer(models.WordLevel({"<s>": 0, "<pad>": 1, "a": 2}, "a")).save(str(tmp_path / "tokenizer.json"))
    source = lines({"text": "a", "label": 1}, tokeniser=tmp_path)
    assert Dataset([source], classifier("input_ids")).load()[0].tolist() == [[2, 1, 1, 1]]
    with pytest.raises(grt.InputError, match="may start at 0 or at 2"):
        Dataset([source], classifier("input_ids", "position_ids"))


@pytest.mark.slow
def test_an_encoder_is_sealed_with_its_tokeniser_and_learns_a_table_of_texts(world, tmp_path):
    nodes = [node("Gather", "table input_ids", "a"), node("ReduceMean", "a axes", keepdims=0)]
    weights = {
        "table": np.random.default_rng(0).normal(0, 0.1, (WORDS, 2)).astype("f4"),
        "axes": np.array([1]),
    }
    model = graph_model(nodes, {"input_ids": np.zeros((4, 5), np.int64)}, weights=weights, opset=20)
    folder, alice = encoder_folder(tmp_path / "encoder"), Device(tmp_path)
    alice.home = world.folder / "alice"
    onnx.save(model, tmp_path / "bag.onnx")
    rows = [f"{1 + n % 3} {4 + n // 20},{('bad', 'good')[n // 20]}\n" for n in range(40)]
    (tmp_path / "own.csv").write_text("text,label\n" + "".join(rows))
    alice.run("seal", "model", "bag.onnx", "--train", "--tokenizer", folder, "-o", "model")
    alice.run("seal", "data", "own.csv", "--model", "model", "--hold-out", "0.2", "-o", "data")
    packed = SealedModel(tmp_path / "model").tokeniser
    assert SealedData(tmp_path / "data").card.naming.tokeniser == hashlib.sha256(packed).hexdigest()
    step, data = TrainingStep(model, tokeniser=packed), [tmp_path / "own.csv"]
    with Trainer(step, data, Plan(5, 1.0), home=world.host, hold_out=0.2) as trainer:
        list(trainer.run())
        assert trainer.held_out[-1].accuracy == 1 and trainer.held_out[-1].loss < trainer.held_out[0].loss / 2
