"""Transcribes English speech with Whisper-tiny inside the TEE.

The decoder is the merged one that optimum exports. It branches on an input, and its key-value cache grows
with each token. The session records it for ranges of shapes by itself.

pip install transformers
python examples/transcribe.py clip.wav
"""

import sys
import wave

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, WhisperFeatureExtractor

import grt

REPOSITORY = "Xenova/whisper-tiny"
PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
SAMPLE_RATE = 16_000
MAX_SECONDS = 30
MAX_TOKENS = 224
HEADS, HEAD_SIZE = 6, 64


def read_clip(path: str) -> np.ndarray:
    """Returns the samples of a 16-bit WAV file, in one channel and at Whisper's rate."""
    with wave.open(path) as clip:
        if clip.getsampwidth() != 2 or clip.getnframes() > MAX_SECONDS * clip.getframerate():
            sys.exit(f"give a WAV file of 16-bit samples that lasts at most {MAX_SECONDS} seconds")
        frames = np.frombuffer(clip.readframes(clip.getnframes()), "<i2").reshape(-1, clip.getnchannels())
        count = len(frames) * SAMPLE_RATE // clip.getframerate()
    # Cutting the spectrum off resamples without aliasing.
    return np.fft.irfft(np.fft.rfft(frames.mean(axis=1) / 32768), count) * count / len(frames)


def transcribe(samples: np.ndarray) -> str:
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    features = WhisperFeatureExtractor()(samples, sampling_rate=SAMPLE_RATE, return_tensors="np")
    with grt.Session(hf_hub_download(REPOSITORY, "onnx/encoder_model.onnx")) as encoder:
        (audio,) = encoder.run(["last_hidden_state"], {"input_features": features["input_features"]})

    with grt.Session(hf_hub_download(REPOSITORY, "onnx/decoder_model_merged.onnx")) as decoder:
        names = [output.name for output in decoder.get_outputs()]
        empty = np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32)
        feeds = {given.name: empty for given in decoder.get_inputs() if given.name.startswith("past")}
        feeds["encoder_hidden_states"] = audio
        tokens: list[int] = []
        while len(tokens) < MAX_TOKENS and tokenizer.eos_token_id not in tokens:
            feeds["input_ids"] = np.array([tokens[-1:] or tokenizer.convert_tokens_to_ids(list(PROMPT))])
            feeds["use_cache_branch"] = np.array([bool(tokens)])
            outputs = dict(zip(names, decoder.run(None, feeds), strict=True))
            for name, value in outputs.items():
                # Only the first call gives the keys and values of the audio.
                if name.startswith("present") and (".decoder." in name or not tokens):
                    feeds[name.replace("present", "past_key_values")] = value
            tokens.append(int(outputs["logits"][0, -1].argmax()))
    return tokenizer.decode(tokens, skip_special_tokens=True).strip()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("give one WAV file")
    try:
        print(transcribe(read_clip(sys.argv[1])))
    except (OSError, EOFError, wave.Error, grt.Error) as error:
        sys.exit(f"cannot transcribe {sys.argv[1]}: {error}")
