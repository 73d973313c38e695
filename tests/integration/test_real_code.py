"""A scratch copy of a model file from transformers."""

import json
import re
from pathlib import Path

import pytest

OPTIONS = {
    "entry": "LlamaModel",
    "init": "LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=24, "
    "num_hidden_layers=2, num_attention_heads=2)",
    "input": "torch.randint(32, (2, 5))",
}


def test_a_residual_turned_in_place_is_repaired_to_the_originals_gradients(project):
    transformers = pytest.importorskip("transformers")
    if not transformers.is_torch_available():
        pytest.skip("this transformers does not support this torch")
    text = (Path(transformers.__file__).parent / "models/llama/modeling_llama.py").read_text(encoding="utf-8")
    text = text.replace("from ...", "from transformers.").replace("from .", "from transformers.models.llama.")
    text = re.sub(r"@auto_docstring(\(.*?\))?\n", "\n", text, flags=re.DOTALL).replace(
        "    \n    def", "    def"
    )
    faulty, count = re.subn(
        r"hidden_states = residual \+ hidden_states",
        "residual += hidden_states; hidden_states = residual",
        text,
    )
    assert count == 2
    project.write("original.py", text.encode())
    project.write("llama.py", faulty.encode())
    options = "".join(f"{key} = {json.dumps(value)}\n" for key, value in OPTIONS.items())
    targets = ['path = "original.py"', 'path = "llama.py"\nreference = "original.py"']
    project.write(
        "pyproject.toml", "".join(f"[[tool.depinplace.targets]]\n{t}\n{options}" for t in targets).encode()
    )
    report = project.fix()
    assert [target.status for target in report.targets] == ["clean", "faulty"], str(report)
    assert (report.exit_code, report.written) == (0, ("llama.py",)), str(report)
    assert [(found.check, found.gradients > 0) for found in report.verifications] == [
        ("plain", True),
        ("known-good", True),
    ]
