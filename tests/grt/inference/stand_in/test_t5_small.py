"""T5-small as optimum exports it, with the merged decoder."""

import pytest

import grt

REASON = "it needs optimum; run scripts/test_libraries.sh"
ORTModelForSeq2SeqLM = pytest.importorskip("optimum.onnxruntime", reason=REASON).ORTModelForSeq2SeqLM
AutoTokenizer = pytest.importorskip("transformers", reason=REASON).AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore")


def test_t5_small_translates_as_on_onnxruntime(server, tmp_path):
    try:
        tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
        ORTModelForSeq2SeqLM.from_pretrained(
            "google-t5/t5-small", export=True, use_merged=True
        ).save_pretrained(tmp_path)
    except OSError as error:
        pytest.skip(f"T5-small cannot be downloaded: {error}")
    theirs = ORTModelForSeq2SeqLM.from_pretrained(tmp_path)
    with grt.replace_onnxruntime(server=server):
        ours = ORTModelForSeq2SeqLM.from_pretrained(tmp_path)
    # The second text reaches the distances at which T5's buckets of positions rest on a logarithm's rounding.
    for text, length in (
        ("The house is wonderful.", None),
        ("The old garden is full of tall trees. " * 16, 140),
    ):
        inputs = tokenizer(f"translate English to German: {text}", return_tensors="pt")
        options = {"max_new_tokens": length or 20, "min_new_tokens": length, "num_beams": 1}
        tokens = ours.generate(**inputs, **options)
        assert tokens.tolist() == theirs.generate(**inputs, **options).tolist()
        assert length or tokenizer.decode(tokens[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
