"""Checks the `serve` example's logits against those of transformers, before and after its sleep.

The sleep wakes from the file. A second server attaches to another process's weights, and must give the same logits.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from libraries import check
from transformers import GPT2Config, GPT2LMHeadModel

NEW_TOKENS = 12
ROUNDS = 2
TOLERANCE = 2e-3


def seeded_model() -> GPT2LMHeadModel:
    """GPT-2's shape. Biases and gains are disturbed too, so that leaving one out would show."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(initializer_range=0.05)).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def program() -> str:
    bundle = Path(os.environ.get("FERRULE_BUNDLE", Path(__file__).resolve().parents[2]))
    return sys.argv[1] if len(sys.argv) > 1 else str(bundle / "examples" / "serve")


@contextmanager
def holder(folder: Path) -> Iterator[Path]:
    """The socket of a process that holds the weights. Their file is gone by then."""
    socket = folder / "socket"
    command = [program(), f"--model={folder}", f"--hold={socket}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            check(any(line.startswith("holding") for line in process.stdout or []), "a process holds the weights")
            (folder / "model.safetensors").unlink()
            yield socket
        finally:
            process.kill()


def serve(folder: Path, prompts: list[list[int]], *more: str) -> tuple[list[list[int]], torch.Tensor]:
    """The new tokens and the last logits of each request, round after round."""
    requests, logits = folder / "requests.txt", folder / "logits.f32"
    requests.write_text("".join(f"{prompt}\n" for prompt in prompts))
    options = [f"--model={folder}", f"--requests={requests}", f"--logits={logits}", "--batch=8"]
    options += [f"--new-tokens={NEW_TOKENS}", f"--rounds={ROUNDS}"]
    output = subprocess.run([program(), *options, *more], check=True, stdout=subprocess.PIPE, text=True)
    lines = re.findall(r"^request \d+: (.*)$", output.stdout, re.MULTILINE)
    values = torch.frombuffer(bytearray(logits.read_bytes()), dtype=torch.float32)
    return [json.loads(line) for line in lines], values.view(ROUNDS * len(prompts), -1)


def main() -> None:
    torch.set_grad_enabled(False)
    model = seeded_model()
    lengths = [*range(1, 40, 2), 300]
    prompts = [torch.randint(model.config.vocab_size, (length,)).tolist() for length in lengths]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        answers, logits = serve(Path(folder), prompts)
        # One worker's batches are the same in each run, so its logits are too.
        loaded = serve(Path(folder), prompts, "--workers=1")[1]
        with holder(Path(folder)) as socket:
            attached = serve(Path(folder), prompts, "--workers=1", f"--attach={socket}")[1]
    check(torch.equal(*loaded.chunk(ROUNDS)), "the logits are the same after a wake from the file")
    check(torch.equal(loaded, attached), "the logits are the same with another process's weights")
    check(len(answers) == ROUNDS * len(prompts), "every request is answered in each round")

    for first, moment in [(0, "before"), (len(prompts), "after")]:
        error = regret = 0.0
        for index, prompt in enumerate(prompts, first):
            tokens = torch.tensor([prompt + answers[index]], device="cuda")
            expected = model(tokens[:, :-1]).logits[0, -NEW_TOKENS:]
            difference = (expected[-1].cpu() - logits[index]).abs()
            error = max(error, difference.nan_to_num(float("inf")).max().item())
            chosen = expected.gather(1, tokens[0, -NEW_TOKENS:, None])[:, 0]
            regret = max(regret, (expected.max(1).values - chosen).max().item())
        check(error < TOLERANCE, f"{moment} the sleep, the logits differ by {error:.1e} at most")
        check(regret < TOLERANCE, f"{moment} the sleep, each token is the likeliest")


if __name__ == "__main__":
    main()
