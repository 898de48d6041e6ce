"""What is decided as an encoder is sealed, and its vectors beside onnxruntime's for one text at a time."""

import numpy as np
import pytest

import grt
from grt.language.encoder import Encoder
from grt.language.encoder_files import EncoderFiles
from grt.language.encoder_plan import plan_encoder
from grt.model import Model
from grt.sealed.plaintext import _named_tensors
from support.encoders import PAD, TOKENS_ONLY, encoder_folder, modules, tiny_encoder
from support.networks import oracle

BOTH = f"{TOKENS_ONLY}, float[batch, 6] sentence_embedding"
POOLER = "float[batch, 6] pooler_output"
NO_FILES = dict.fromkeys(("modules", "pooling", "sentence_bert_config"))
TEXTS = [[3, 4, 5], [7], [*range(1, 17), 1, 2], [9, 9], [2, 1, 2]]


def planned(folder, model, files=None, shapes=None, dims=None, **options):
    settings = EncoderFiles(str(encoder_folder(folder, **files or {})))
    return plan_encoder(Model.load(model), settings, PAD, shapes or {}, dims or {}, {}, {}, **options)


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize(
    ("export", "given", "wanted"),
    [
        ({}, {}, lambda tokens, _: unit(tokens.mean(0))),
        ({"outputs": f"{TOKENS_ONLY}, {POOLER}"}, {}, lambda tokens, _: unit(tokens.mean(0))),
        ({"kind": "int32", "shape": "3, 20"}, {"pooling": "cls"}, lambda tokens, _: unit(tokens[0])),
        ({"shape": "?, ?"}, {"files": NO_FILES, "pooling": "last"}, lambda tokens, _: unit(tokens[-1])),
        ({}, {"dims": {"batch": range(2, 4)}, "normalise": False}, lambda tokens, _: tokens.mean(0)),
        (
            {},
            {"files": {"modules": modules("Transformer", "Pooling"), "pooling": {"pooling_mode": "cls"}}},
            lambda tokens, _: tokens[0],
        ),
        ({"outputs": BOTH}, {"files": {"modules": modules("Dense")}}, lambda _, sentence: sentence),
        ({"outputs": BOTH}, {"pooling": "cls"}, lambda tokens, _: unit(tokens[0])),
    ],
)
def test_a_batch_gives_the_vectors_of_each_text_alone(tmp_path, export, given, wanted):
    model = tiny_encoder(**export)
    plan = planned(tmp_path, model, **given)
    encoder = Encoder(plan.embedding, *_named_tensors(Model.load(model).split(plan.shapes)))
    vectors = {}
    for numbers in encoder.batches(list(map(len, TEXTS))):
        assert len(numbers) <= plan.batch
        batch = [TEXTS[number] for number in numbers]
        results = oracle(model, encoder.feeds(batch))
        vectors.update(zip(numbers, encoder.vectors(results, list(map(len, batch))), strict=True))
    for number, text in enumerate(TEXTS):
        ids = np.int64([text])
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        alone = oracle(tiny_encoder(BOTH), feeds | {"position_ids": np.arange(len(text))[None] + 2})
        np.testing.assert_allclose(vectors[number], wanted(*(each[0] for each in alone.values())), atol=1e-5)


@pytest.mark.parametrize(
    ("given", "batch", "length"),
    [
        ({}, 32, 20),
        ({"files": {"sentence_bert_config": None}}, 32, 22),
        (
            {"files": {"config": {"model_type": "bert"}, "sentence_bert_config": {"max_seq_length": 512}}},
            8,
            512,
        ),
        ({"dims": {"length": range(1, 9)}}, 32, 8),
        ({"shapes": {"attention_mask": (2, range(1, 22))}}, 2, 21),
    ],
)
def test_the_ranges_follow_the_models_limit_unless_given(tmp_path, given, batch, length):
    plan = planned(tmp_path, tiny_encoder(), **given)
    assert (plan.batch, plan.embedding.max_tokens) == (batch, length)


def test_the_ranges_shrink_to_fit_a_record(tmp_path):
    files = {"config": {"model_type": "bert"}, "sentence_bert_config": {"max_seq_length": 1 << 21}}
    with pytest.warns(UserWarning, match="a text may have 524,288"):
        assert planned(tmp_path, tiny_encoder(), files).batch == 1


@pytest.mark.parametrize(
    ("export", "given", "cause"),
    [
        ({}, {"files": NO_FILES}, "give --pooling"),
        ({}, {"pooling": "max"}, "must be mean, cls or last"),
        ({}, {"files": {"pooling": {"pooling_mode_max_tokens": True}}}, "pools by max_tokens"),
        ({}, {"files": {"pooling": {"pooling_mode": ["cls", "mean"]}}}, "pools by cls and mean"),
        ({}, {"files": {"modules": modules("Transformer", "Pooling", "Dense")}}, "the layer Dense"),
        ({}, {"files": {"modules": [{"type": "Pooling", "path": "../x"}]}}, "no subfolder"),
        ({}, {"files": {"modules": {}}}, "modules.json is invalid"),
        ({}, {"files": {"config": None}}, "put its config.json"),
        ({}, {"files": NO_FILES | {"config": {"model_type": "bert"}}}, "how many tokens"),
        ({}, {"dims": {"length": range(1, 24)}}, "positions for 22 tokens, not 23"),
        ({}, {"dims": {"batch": 1 << 16}, "shapes": {"input_ids": (1 << 16, 22)}}, "above 32 MiB"),
        ({}, {"shapes": {"input_ids": (1, 4), "attention_mask": (1, 5)}}, "length is 4 and 5"),
        ({"kind": "int16"}, {}, "not int32 or int64"),
        ({"outputs": POOLER}, {}, "plainly its embedding"),
        ({"outputs": "float[batch, 6] sentence_embedding"}, {"pooling": "cls"}, "pools by itself"),
    ],
)
def test_what_could_give_wrong_vectors_is_refused(tmp_path, export, given, cause):
    with pytest.raises(grt.InputError, match=cause):
        planned(tmp_path, tiny_encoder(**export), **given)
