"""An encoder in one process feeds a decoder in another, with the output of one process."""

import multiprocessing

import torch
from torch import nn

import tensorferry
import tensorferry.testing

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
VOCABULARY, WIDTH, REQUESTS = 1000, 64, 4


def make_encoder() -> nn.Module:
    torch.manual_seed(1)  # stands in for loading weights
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=128, batch_first=True)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.TransformerEncoder(layer, 2)).to(DEVICE).eval()


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layer = nn.TransformerDecoderLayer(WIDTH, nhead=4, dim_feedforward=128, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.layer(self.embed(ids), hidden))
        return logits


def make_decoder() -> nn.Module:
    torch.manual_seed(2)
    return Decoder().to(DEVICE).eval()


def prompt(request: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(request)
    return torch.randint(VOCABULARY, (2, 16 + request), generator=generator).to(DEVICE)


@torch.inference_mode()
def encode() -> None:
    encoder = make_encoder()
    with tensorferry.connect("encoder") as client:  # leaving it waits until the sends are accepted
        for request in range(REQUESTS):
            ids = prompt(request)
            # Each step makes new tensors and changes no old one, so it need not wait for the copy.
            tensors = {"ids": ids, "hidden": encoder(ids)}
            client.send("decoder/inbox", tensors, metadata={"request": str(request)}, block=False)


@torch.inference_mode()
def decode() -> None:
    decoder, reference = make_decoder(), make_encoder()
    with tensorferry.connect("decoder") as client:
        for _ in range(REQUESTS):
            with client.recv("inbox", timeout=120) as p:
                request = int(p.metadata["request"])
                logits = decoder(**p.to_torch(DEVICE))

            ids = prompt(request)
            assert torch.equal(logits, decoder(ids, reference(ids)))
            print(f"request {request}: logits {list(logits.shape)} on {DEVICE} equal the one-process run")


if __name__ == "__main__":
    with tensorferry.testing.workers("encoder", "decoder", flags=["--device", DEVICE]):
        producer = multiprocessing.get_context("spawn").Process(target=encode, daemon=True)
        producer.start()
        decode()
        producer.join()
