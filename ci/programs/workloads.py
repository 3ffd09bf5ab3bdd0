#!/usr/bin/env python3
"""Programs that know nothing of Ferrule. Each repeats a seeded round of work, and prints a digest of it.

usage: workloads.py NAME

It ends when its input does. It then asks for more than `TOO_MUCH`, and says whether it was refused.
"""

import atexit
import hashlib
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

TOO_MUCH = 6 << 30

# A round gives an array. The other function makes the large request, and says whether it was refused.
Workload = tuple[Callable[[], Any], Callable[[], bool]]


def refuses(error: type[BaseException], request: Callable[[], object]) -> Callable[[], bool]:
    def is_refused() -> bool:
        try:
            request()
        except error:
            return True
        return False

    return is_refused


def llama(torch: Any) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 2, "num_attention_heads": 8}
    return LlamaForCausalLM(LlamaConfig(vocab_size=4096, initializer_range=0.2, eos_token_id=None, **sizes)).cuda()


def torch_refuses(torch: Any) -> Callable[[], bool]:
    return refuses(torch.OutOfMemoryError, lambda: torch.empty(TOO_MUCH, dtype=torch.uint8, device="cuda"))


def torch_training() -> Workload:
    """With cuBLAS, cuDNN, cuFFT, cuSOLVER and the threads of `backward`."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    torch.use_deterministic_algorithms(True)
    nn = torch.nn
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Conv1d(64, 64, 3, padding=1), nn.TransformerEncoder(layer, 2)).cuda()
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def train() -> Any:
        model.load_state_dict(start)
        torch.cuda.manual_seed(0)
        optimizer, losses = torch.optim.AdamW(model.parameters()), []
        for step in range(6):
            batch = torch.randn(32 + 24 * step, 64, 256, device="cuda")
            target = torch.fft.fft(batch).real / 16 + torch.linalg.qr(batch[0]).R.mean()
            with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
                loss = nn.functional.mse_loss(model(batch), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).cpu().numpy()

    return train, torch_refuses(torch)


def torch_generate() -> Workload:
    """With a static cache, transformers compiles the step and captures it."""
    import torch
    from torch._inductor import config

    # On that allocator the compiler's graphs fail, with or without Ferrule.
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        config.triton.cudagraph_capture_sizes = ()
    model, prompt = llama(torch).eval(), torch.arange(1, 9, device="cuda")[None]

    def generate() -> Any:
        return model.generate(prompt, max_new_tokens=24, do_sample=False, cache_implementation="static").cpu().numpy()

    return generate, torch_refuses(torch)


def torch_ranks() -> Workload:
    """This process and a child, whose kernels wait for each other through NCCL."""
    rank = int(os.environ.get("RANK", "0"))
    # To NCCL, ranks on one GPU must be on different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    store = os.environ.setdefault("STORE", f"{tempfile.mkdtemp()}/store")
    if rank == 0:
        other = subprocess.Popen(sys.orig_argv, env=os.environ | {"RANK": "1"}, stdout=subprocess.DEVNULL)
        atexit.register(other.kill)
    import torch

    torch.distributed.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    start = torch.arange(1 << 16, device="cuda") % (7 + rank)

    def reduce() -> Any:
        values = start.clone()
        for _ in range(2):
            torch.distributed.all_reduce(values)
        return values.cpu().numpy()

    while rank:
        reduce()
    return reduce, torch_refuses(torch)


def jax_training() -> Workload:
    os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
    import jax
    import jax.numpy as jnp
    import numpy

    inputs, start = jax.random.normal(jax.random.key(0), (2, 1024, 1024)) / 32

    def loss(weights: Any) -> Any:
        return jnp.square(jnp.tanh(inputs @ weights) @ weights - inputs).mean()

    step = jax.jit(lambda weights: weights - jax.grad(loss)(weights))

    def train() -> Any:
        weights = start
        for _ in range(50):
            weights = step(weights)
        return numpy.asarray(weights[0])

    return train, refuses(jax.errors.JaxRuntimeError, lambda: jnp.zeros(TOO_MUCH // 4).block_until_ready())


def cupy_solving() -> Workload:
    import cupy
    import numpy

    matrix = cupy.asarray(numpy.random.default_rng(0).standard_normal((1024, 1024)))

    def solve() -> Any:
        rows = [cupy.linalg.solve(matrix @ matrix.T + cupy.eye(1024), matrix[row]) for row in range(4)]
        return cupy.fft.fft(cupy.stack(rows)).get()

    return solve, refuses(cupy.cuda.memory.OutOfMemoryError, lambda: cupy.empty(TOO_MUCH, "u1"))


WORKLOADS = {work.__name__: work for work in (torch_training, torch_generate, torch_ranks, jax_training, cupy_solving)}


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1] not in WORKLOADS:
        sys.exit(f"{__doc__}\nThe names are {', '.join(WORKLOADS)}.")
    run_round, is_refused = WORKLOADS[sys.argv[1]]()
    while True:
        print(hashlib.sha256(run_round().tobytes()).hexdigest()[:16], flush=True)
        if select.select([sys.stdin], [], [], 0)[0]:
            break
    print("refused" if is_refused() else "granted", flush=True)


if __name__ == "__main__":
    main()
