"""OpenAI's own client gets embeddings from `grt proxy`, and through it from a real host and TEE."""

import numpy as np
import openai
import pytest

from support.encoders import END, START, WIDTH, encoder_folder, tiny_encoder
from support.hosting import UNCONFINED, Parties, listening
from support.networks import oracle


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    world = Parties(tmp_path_factory.mktemp("proxy_embeddings"), ["alice"])
    folder = encoder_folder(world.folder / "encoder")
    sealed = world.seal(folder / "model.onnx", "--tokenizer", folder, "--dim", "batch=1..3")
    with listening(world.host, "host", sealed) as (host_url, _):
        world.release(host_url, sealed, "alice")
        with (
            listening(world.devices["alice"], "proxy", host_url, UNCONFINED, "--pad", 8) as (url, _),
            openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
        ):
            yield client


def expected(tokens):
    ids = np.int64([tokens])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    results = oracle(tiny_encoder(), feeds | {"position_ids": np.arange(len(tokens))[None] + 2})
    total = results["last_hidden_state"][0].sum(0)
    return total / np.linalg.norm(total)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": WIDTH}])
@pytest.mark.parametrize(
    ("given", "rows"),
    [
        ("3 4", [[START, 3, 4, END]]),
        (["3 4 5", "6"], [[START, 3, 4, 5, END], [START, 6, END]]),
        ([7, 8], [[7, 8]]),
        ([[7, 8], [9]], [[7, 8], [9]]),
    ],
)
def test_the_embeddings_are_onnxruntimes(api, given, rows, options):
    answer = api.embeddings.create(model="any", input=given, **options)
    assert [each.index for each in answer.data] == list(range(len(rows)))
    np.testing.assert_allclose([each.embedding for each in answer.data], list(map(expected, rows)), atol=1e-5)
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, rows))
    assert answer.model == api.models.list().data[0].id


def test_what_an_encoder_cannot_do_is_refused_by_name(api):
    for fields in ({"input": "1 " * 30}, {"input": [[1 << 70]]}, {"input": []}, {"dimensions": WIDTH - 1}):
        with pytest.raises(openai.BadRequestError) as refused:
            api.embeddings.create(**{"model": "any", "input": "1"} | fields)
        assert refused.value.param in fields
    with pytest.raises(openai.BadRequestError, match="use /v1/embeddings"):
        api.chat.completions.create(model="any", messages=[{"role": "user", "content": "1"}])
