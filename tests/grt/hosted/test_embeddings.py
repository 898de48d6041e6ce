"""Embeddings from a sealed encoder, through a real host and TEE."""

import contextlib
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import grt
from grt.hosted.embeddings import Embedder
from support.encoders import END, START, encoder_folder, tiny_encoder
from support.hosting import Parties, listening
from support.networks import oracle


@contextlib.contextmanager
def hosting(world, *words):
    sealed = world.seal(*words)
    with listening(world.host, "host", sealed) as (url, _):
        yield url, sealed


@contextlib.asynccontextmanager
async def embedder(world, url, pad=False):
    client = world.client(url, "alice")
    try:
        yield Embedder(client, await client.connect(), pad)
    finally:
        await client.close()


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    world = Parties(tmp_path_factory.mktemp("embeddings"), ["alice"])
    folder = encoder_folder(world.folder / "encoder")
    options = "--tokenizer", folder, "--dim", "batch=1..3", "--hide-architecture"
    with hosting(world, folder / "model.onnx", *options) as (url, sealed):
        world.release(url, sealed, "alice")
        yield world, url


def alone(tokens):
    ids = np.int64([tokens])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    results = oracle(tiny_encoder(), feeds | {"position_ids": np.arange(len(tokens))[None] + 2})
    mean = results["last_hidden_state"][0].mean(0)
    return mean / np.linalg.norm(mean)


@pytest.mark.parametrize("pad", [False, True])
async def test_the_vectors_are_onnxruntimes_in_the_order_of_the_inputs(hosted, pad):
    texts = [[n * 5 % 17 for n in range(length)] for length in (18, 1, 7, 3, 2, 7, 12)]
    async with embedder(*hosted, pad) as model:
        vectors, count = await model.embed([*(" ".join(map(str, text)) for text in texts), [4, 5]])
    tokens = [*([START, *text, END] for text in texts), [4, 5]]
    assert (vectors.dtype, count) == (np.float32, sum(map(len, tokens)))
    np.testing.assert_allclose(vectors, list(map(alone, tokens)), atol=1e-5)


async def test_an_input_that_the_model_cannot_take_whole_is_refused(hosted):
    async with embedder(*hosted) as model:
        for inputs, cause in (
            (["1", "1 " * 19], "input 2 has 21 tokens, and the model takes 1 to 20"),
            (["1 " * 10**6], "characters"),
            ([[1, 20]], "none of this model's tokens"),
            ([""], "empty"),
            ([], "1 to 2,048"),
            (["1"] * 2049, "1 to 2,048"),
        ):
            with pytest.raises(grt.InputError, match=cause):
                await model.embed(inputs)


def test_a_model_without_a_tokeniser_gives_no_embeddings():
    attested = SimpleNamespace(welcome=SimpleNamespace(tensors=object()))
    with pytest.raises(grt.InputError, match="no encoder with a tokeniser"):
        Embedder(SimpleNamespace(tokeniser=b""), attested, False)


@pytest.mark.slow
async def test_minilm_gives_the_vectors_of_onnxruntime_and_transformers_tokeniser(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    hub, transformers = pytest.importorskip("huggingface_hub"), pytest.importorskip("transformers")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        tokeniser = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    texts = [
        "A cat sits on the mat.",
        "Shares fell in Zürich today, after the news. " * 20,
        "A kitten rests.",
    ]
    world = Parties(tmp_path, ["alice"])
    with hosting(world, path, "--tokenizer", name) as (url, sealed):
        await world.release_async(url, sealed, world.terms("alice"))
        async with embedder(world, url) as model:
            vectors, _ = await model.embed(texts)
    network = onnx.load(path)
    for text, vector in zip(texts, vectors, strict=True):
        feeds = dict(tokeniser(text, return_tensors="np", return_token_type_ids=True))
        mean = oracle(network, feeds)["last_hidden_state"][0].mean(0)
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-5)
    assert vectors[0] @ vectors[2] > vectors[0] @ vectors[1] + 0.2
