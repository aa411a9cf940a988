"""Whisper's encoder in one process feeds its decoder in another, with the transcript of one process."""

import argparse
import multiprocessing
import queue
import sys
import wave
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers  # type: ignore[import-not-found,unused-ignore]
from numpy.typing import NDArray

import tensorferry

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
RATE = 16_000  # samples a second
WINDOW = 30  # Whisper reads this many seconds at a time


def read_speech(path: str) -> list[NDArray[np.float32]]:
    """Returns a WAV file's sound as windows of one channel, at Whisper's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2 or not file.getnframes():
            raise wave.Error("it must have samples of 16 bits")
        rate = file.getframerate()
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
    sound = torch.from_numpy(frames.mean(axis=1, dtype=np.float32) / 32768)
    return [resample(window, rate).numpy() for window in torch.split(sound, WINDOW * rate)]


def resample(sound: torch.Tensor, rate: int) -> torch.Tensor:
    length = max(len(sound) * RATE // rate, 1)
    resampled: torch.Tensor = torch.fft.irfft(torch.fft.rfft(sound, norm="forward"), length, norm="forward")
    return resampled


class Whisper:
    def __init__(self, name: str) -> None:
        library: Any = transformers
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        self.processor = library.WhisperProcessor.from_pretrained(name)
        self.model = library.WhisperForConditionalGeneration.from_pretrained(name).to(DEVICE).eval()

    def features(self, window: NDArray[np.float32]) -> Any:
        inputs = self.processor(window, sampling_rate=RATE, return_tensors="pt")
        return inputs.input_features.to(DEVICE, self.model.dtype)

    def transcribe(self, **inputs: Any) -> str:
        tokens = self.model.generate(**inputs, task="transcribe")
        return str(self.processor.batch_decode(tokens, skip_special_tokens=True)[0]).strip()


@torch.inference_mode()
def encode(name: str, windows: list[NDArray[np.float32]], encoded: Any) -> None:
    whisper = Whisper(name)
    for window in windows:
        encoded.put(whisper.model.get_encoder()(whisper.features(window)))  # a transformers output, as it is
    encoded.put(None)


def outputs(encoded: Any, encoder: Any) -> Iterator[Any]:
    """Yields what the encoder puts, and stops the program if the encoder has failed."""
    while True:
        try:
            output = encoded.get(timeout=1)
        except queue.Empty:
            if encoder.exitcode:
                sys.exit("the encoder has failed")
            continue
        if output is None:
            return
        yield output


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", help="a WAV file with 16-bit samples")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name on Hugging Face, or a folder")
    parser.add_argument("--check", action="store_true", help="compare with the transcript of one process")
    arguments = parser.parse_args()
    try:
        windows = read_speech(arguments.speech)
    except (OSError, EOFError, wave.Error) as error:
        parser.error(f"{arguments.speech} cannot be read as a WAV file: {error}")

    encoded: Any = tensorferry.Queue(maxsize=4)
    spawn = multiprocessing.get_context("spawn")
    encoder = spawn.Process(target=encode, args=(arguments.model, windows, encoded), daemon=True)
    encoder.start()
    whisper = Whisper(arguments.model)
    lines = []
    for output in outputs(encoded, encoder):
        lines.append(whisper.transcribe(encoder_outputs=output))
        print(lines[-1])
    encoder.join()

    if arguments.check:
        alone = [whisper.transcribe(input_features=whisper.features(window)) for window in windows]
        if lines != alone:
            sys.exit(f"the one-process run gives {alone}")
        print("This equals the one-process run.")


if __name__ == "__main__":
    main()
