"""fastembed and optimum give the same results on grt as on onnxruntime, with tiny random models."""

import contextlib

import numpy as np
import pytest

import grt
from grt.recordings.provider import RecordingProvider

REASON = "it needs fastembed and optimum; run scripts/test_libraries.sh"
fastembed = pytest.importorskip("fastembed", reason=REASON)
optimum = pytest.importorskip("optimum.onnxruntime", reason=REASON)
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore:::transformers", "ignore:::optimum")

WORDS = [f"w{number}" for number in range(60)]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
WIDTH = 32
NEW_TOKENS = 40
with_and_without_binding = pytest.mark.parametrize("binding", [False, True], ids=["run", "io_binding"])


def exported(folder, model_class, config, ort_class, **options):
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder / "torch")
    ort_class.from_pretrained(folder / "torch", export=True, **options).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY))
    transformers.BertTokenizerFast(str(folder / "vocab.txt"), model_max_length=512).save_pretrained(folder)
    config = transformers.BertConfig(len(VOCABULARY), WIDTH, 2, 2, 2 * WIDTH, initializer_range=0.3)
    return exported(folder, transformers.BertModel, config, optimum.ORTModelForFeatureExtraction)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    config = transformers.GPT2Config(
        99, 1024, WIDTH, 2, 2, initializer_range=0.3, bos_token_id=0, eos_token_id=0, pad_token_id=0
    )
    folder = tmp_path_factory.mktemp("gpt2")
    return exported(folder, transformers.GPT2LMHeadModel, config, optimum.ORTModelForCausalLM)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    config = transformers.T5Config(
        99, WIDTH, 16, 2 * WIDTH, 2, num_heads=2, decoder_start_token_id=0, tie_word_embeddings=False
    )
    folder, model_class = tmp_path_factory.mktemp("t5"), transformers.T5ForConditionalGeneration
    return exported(folder, model_class, config, optimum.ORTModelForSeq2SeqLM, use_merged=True)


@pytest.fixture
def recordings(served, server, monkeypatch):
    """The skeletons that are recorded during the test, which starts with an empty cache."""
    served[0].run("cache", "prune")
    skeletons, record = [], RecordingProvider.record

    def counted(self, skeleton, *args):
        skeletons.append(skeleton)
        return record(self, skeleton, *args)

    monkeypatch.setattr(RecordingProvider, "record", counted)
    return skeletons


def batches_of_texts():
    rng = np.random.default_rng(0)
    return [
        [" ".join(rng.choice(WORDS, rng.integers(1, 30))) for _ in range(size)] for size in (2, 5, 1, 3, 4, 6)
    ]


def test_fastembed_embeds_texts(bert, server, recordings):
    from fastembed.common.model_description import ModelSource, PoolingType

    fastembed.TextEmbedding.add_custom_model(
        "tiny/bert", PoolingType.MEAN, True, ModelSource(hf="tiny/bert"), WIDTH, "model.onnx"
    )
    options = {"specific_model_path": str(bert), "cache_dir": str(bert / "cache"), "local_files_only": True}
    theirs = fastembed.TextEmbedding("tiny/bert", **options)
    with grt.replace_onnxruntime(server=server):
        ours = fastembed.TextEmbedding("tiny/bert", **options)
    with contextlib.closing(ours.model.model):
        for texts in batches_of_texts():
            np.testing.assert_allclose(list(ours.embed(texts)), list(theirs.embed(texts)), atol=1e-5)
    assert 1 <= len(recordings) <= 3


@with_and_without_binding
def test_optimum_extracts_features(bert, server, recordings, binding):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    theirs = optimum.ORTModelForFeatureExtraction.from_pretrained(bert)
    with grt.replace_onnxruntime(server=server):
        ours = optimum.ORTModelForFeatureExtraction.from_pretrained(bert, use_io_binding=binding)
    with ours.session:
        assert ours.output_shapes == theirs.output_shapes and ours.input_shapes == theirs.input_shapes
        for texts in batches_of_texts():
            inputs = tokenizer(texts, padding=True, return_tensors="pt")
            actual, expected = ours(**inputs).last_hidden_state, theirs(**inputs).last_hidden_state
            np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert 1 <= len(recordings) <= 3


def test_optimum_takes_a_session_that_is_given_to_it(bert, server):
    theirs = optimum.ORTModelForFeatureExtraction.from_pretrained(bert)
    inputs = transformers.AutoTokenizer.from_pretrained(bert)(["w1 w2 w3"], return_tensors="pt")
    with grt.Session(bert / "model.onnx", server=server) as session:
        ours = optimum.ORTModelForFeatureExtraction(session=session, config=theirs.config)
        np.testing.assert_allclose(ours(**inputs)[0], theirs(**inputs)[0], atol=1e-4)


def assert_same_generation(ours, theirs):
    rng = np.random.default_rng(0)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    for length in (5, 9, 3):
        prompt = torch.from_numpy(rng.integers(2, 99, (1, length)))
        actual, expected = (
            model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
            for model in (ours, theirs)
        )
        assert actual.sequences.tolist() == expected.sequences.tolist()
        logits = torch.stack(expected.logits)
        np.testing.assert_allclose(torch.stack(actual.logits), logits, atol=1e-3 * float(logits.abs().max()))


@with_and_without_binding
def test_optimum_generates_with_a_key_value_cache(gpt2, server, recordings, binding):
    theirs = optimum.ORTModelForCausalLM.from_pretrained(gpt2)
    with grt.replace_onnxruntime(server=server):
        ours = optimum.ORTModelForCausalLM.from_pretrained(gpt2, use_io_binding=binding)
    with ours.session:
        assert ours.can_use_cache
        assert_same_generation(ours, theirs)
    assert 1 <= len(recordings) <= 3


@with_and_without_binding
def test_optimum_generates_with_an_encoder_and_a_merged_decoder(t5, server, recordings, binding):
    theirs = optimum.ORTModelForSeq2SeqLM.from_pretrained(t5)
    with grt.replace_onnxruntime(server=server):
        ours = optimum.ORTModelForSeq2SeqLM.from_pretrained(t5, use_io_binding=binding)
    with ours.encoder.session, ours.decoder.session:
        assert "use_cache_branch" in ours.decoder.input_names
        assert_same_generation(ours, theirs)
    assert 2 <= len(recordings) <= 6
