"""Where the test programs are, and what the smallest of them start from."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
TRAIN = (FIXTURES / "train.py").read_text()
