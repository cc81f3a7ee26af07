"""What the comparisons, the peers and the data sets have in common. It imports none of them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
