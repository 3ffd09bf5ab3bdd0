"""A seeded training run, whose losses must not depend on the allocator."""

from typing import Any

STEPS = 60
FEATURES, HIDDEN, CLASSES = 64, 512, 10


def losses_of_training(torch: Any) -> list[float]:
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Linear(FEATURES, HIDDEN), nn.LayerNorm(HIDDEN), nn.GELU(), nn.Dropout(0.1)),
        *(nn.Linear(HIDDEN, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, CLASSES)),
    ).cuda()
    teacher = torch.randn(FEATURES, CLASSES).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for step in range(STEPS):
        # Batches of many sizes make the allocator split, merge and reuse.
        inputs = torch.randn(256 + step * 397 % 2048, FEATURES, device="cuda")
        loss = nn.functional.mse_loss(model(inputs), inputs @ teacher)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return list(torch.stack(losses).tolist())
