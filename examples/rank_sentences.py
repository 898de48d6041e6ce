"""Embeds sentences with MiniLM inside the TEE, and ranks them by their similarity to a query.

pip install huggingface_hub tokenizers
python examples/rank_sentences.py ["a query" "a sentence" "another sentence" ...]
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import grt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
DEFAULT_TEXTS = (
    "How do I keep my data private on a phone?",
    "The train to the coast leaves at noon.",
    "Knead the dough until it is smooth.",
    "A trusted execution environment shields secrets on mobile devices.",
    "Graphics processors multiply matrices quickly.",
)


def embed(texts: list[str]) -> np.ndarray:
    """Returns a unit vector for each text: the normalised sum of its tokens' embeddings."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    # From release 1 of `tokenizers`, it must be compiled before use.
    compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    encoded = compiled.encode_batch(texts)
    feeds = {
        "input_ids": np.array([encoding.ids for encoding in encoded]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encoded]),
        "token_type_ids": np.array([encoding.type_ids for encoding in encoded]),
    }
    with grt.Session(hf_hub_download(REPOSITORY, "onnx/model.onnx")) as session:
        (tokens,) = session.run(["last_hidden_state"], feeds)
    sums = (tokens * feeds["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    query, *sentences = sys.argv[1:] or DEFAULT_TEXTS
    if not sentences:
        sys.exit("give a query and at least one sentence")
    embeddings = embed([query, *sentences])
    print(query)
    for score, sentence in sorted(zip(embeddings[1:] @ embeddings[0], sentences, strict=True), reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
