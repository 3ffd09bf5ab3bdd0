"""Checks that our slices of a checkpoint equal those of Python's safetensors. It needs NumPy and ml_dtypes.

usage: check_slices.py SLICE_CHECKPOINT_EXAMPLE FILE RANKS
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401  It gives NumPy bfloat16.
from safetensors import safe_open


def compare(whole: str, part: Path, dimension: int, rank: int, ranks: int) -> int:
    """Gives the number of tensors."""
    with safe_open(whole, "numpy") as theirs, safe_open(part, "numpy") as ours:
        if theirs.keys() != ours.keys() or (theirs.metadata() or {}) != (ours.metadata() or {}):
            sys.exit("the names or the metadata differ")
        for name in theirs.keys():
            stored = theirs.get_slice(name)
            if dimension < len(stored.get_shape()):
                each = stored.get_shape()[dimension] // ranks
                expected = stored[(slice(None),) * dimension + (slice(rank * each, (rank + 1) * each),)]
            else:
                expected = theirs.get_tensor(name)
            found = ours.get_tensor(name)
            if (found.dtype, found.shape, found.tobytes()) != (expected.dtype, expected.shape, expected.tobytes()):
                sys.exit(f"{name} differs for rank {rank} of dimension {dimension}")
        return len(theirs.keys())


def main() -> None:
    program, path, ranks = sys.argv[1], sys.argv[2], int(sys.argv[3])
    for dimension in (0, 1):
        for rank in range(ranks):
            with tempfile.TemporaryDirectory() as folder:
                part = Path(folder) / "part.safetensors"
                options = [f"--dimension={dimension}", f"--rank={rank}", f"--ranks={ranks}", f"--save={part}"]
                subprocess.run([program, path, *options], check=True, stdout=subprocess.DEVNULL)
                count = compare(path, part, dimension, rank, ranks)
        print(f"dimension {dimension}: {count} tensors are equal for each of {ranks} ranks")


if __name__ == "__main__":
    main()
