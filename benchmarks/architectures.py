"""Tiny configurations of library models, and scratch copies of the files that define them."""

import ast
import importlib.util
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


@dataclass(frozen=True)
class Architecture:
    module: str
    build: str  # an expression in the module's namespace
    input: str

    @property
    def name(self) -> str:
        parts = self.module.split(".")
        return f"{parts[0]}/{parts[-1].removeprefix('modeling_')}"

    @cached_property
    def source(self) -> str:
        """The library's file, made importable on its own, with a factory named `build`."""
        spec = importlib.util.find_spec(self.module)
        assert spec and spec.origin
        tree = ast.parse(Path(spec.origin).read_text(encoding="utf-8"))
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative = "." * node.level + (node.module or "")
                node.module, node.level = importlib.util.resolve_name(relative, spec.parent), 0
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                node.decorator_list = [d for d in node.decorator_list if not _REGISTERS.match(ast.unparse(d))]
        return f"{ast.unparse(tree)}\n\ndef build():\n    return {self.build}\n"


# These insist on the file's place in its library.
_REGISTERS = re.compile("register_model|auto_docstring|handle_legacy_interface")
_IMAGE = "torch.randn(2, 3, 32, 32)"
_TORCHVISION = {
    "resnet": "ResNet(Bottleneck, [1, 1, 1, 1], 5, width_per_group=4)",
    "densenet": "DenseNet(4, (2, 2), 8, drop_rate=0.1, num_classes=5)",
    "squeezenet": "SqueezeNet('1_1', 5)",
    "mobilenetv2": "MobileNetV2(5, 0.25, [[1, 16, 1, 1], [2, 32, 2, 2]])",
    "shufflenetv2": "ShuffleNetV2([2, 2, 2], [8, 8, 16, 16, 16], 5)",
    "mnasnet": "MNASNet(0.1, 5)",
    "vision_transformer": "VisionTransformer(32, 8, 2, 2, 16, 24, 0.1, num_classes=5, representation_size=8)",
    "swin_transformer": "SwinTransformer([4, 4], 8, [2, 2], [2, 2], [2, 2], dropout=0.1, num_classes=5)",
    "convnext": "ConvNeXt([CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)], num_classes=5)",
}
_VIT = "img_size=32, patch_size=8, embed_dim=16, depth=2, num_heads=2, num_classes=5"
_TIMM = {
    "vision_transformer": f"VisionTransformer({_VIT}, init_values=0.5)",
    "beit": f"Beit({_VIT}, init_values=0.5, use_rel_pos_bias=True)",
    "cait": f"Cait({_VIT}, init_values=0.5)",
    "xcit": f"Xcit({_VIT})",
    "convit": f"ConVit({_VIT}, local_up_to_layer=1)",
    "eva": f"Eva({_VIT})",
    "mlp_mixer": "MlpMixer(5, 32, patch_size=8, num_blocks=2, embed_dim=16)",
    "convmixer": "ConvMixer(8, 2, 3, 4, num_classes=5)",
    "convnext": "ConvNeXt(num_classes=5, depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), ls_init_value=0.5)",
    "resnet": "ResNet(BasicBlock, (1, 1, 1, 1), 5, channels=(8, 8, 16, 16))",
    "swin_transformer": "SwinTransformer(32, 4, 3, 5, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=2)",
    "pvt_v2": "PyramidVisionTransformerV2(num_classes=5, depths=(1,) * 4, embed_dims=(8,) * 4, num_heads=(1,) * 4)",
    "metaformer": "MetaFormer(num_classes=5, depths=(1, 1, 1, 1), dims=(8, 8, 16, 16))",
    "focalnet": "FocalNet(num_classes=5, embed_dim=8, depths=(1, 1, 1, 1))",
    "edgenext": "EdgeNeXt(num_classes=5, dims=(16,) * 4, depths=(1, 2, 2, 2), heads=(2,) * 4, ls_init_value=0.5)",
    "davit": "DaVit(num_classes=5, depths=(1,) * 4, embed_dims=(8,) * 4, num_heads=(2,) * 4, window_size=2)",
}
_TEXT = (
    "vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2, "
    "pad_token_id=0, bos_token_id=1, eos_token_id=2, attn_implementation='eager'"
)
_GROUPED = ", num_key_value_heads=2, head_dim=8"
_TRANSFORMERS = {
    **dict.fromkeys(("Bert", "Roberta", "MPNet", "GPT2", "GPTNeoX", "Bloom", "Falcon", "Ernie"), ""),
    **dict.fromkeys(("Albert", "Electra", "RoFormer"), ", embedding_size=8"),
    **dict.fromkeys(("Llama", "Mistral", "Qwen2", "Gemma", "Gemma2", "Olmo", "Phi", "Starcoder2"), _GROUPED),
    **dict.fromkeys(("StableLm", "Cohere", "Granite"), ", num_key_value_heads=2"),
    "DistilBert": ", hidden_dim=24",
    "GPTJ": ", rotary_dim=4",
    "OPT": ", ffn_dim=24, word_embed_proj_dim=16",
    "DebertaV2": "",
}
_FOLDERS = {"GPTNeoX": "gpt_neox", "DebertaV2": "deberta_v2"}


def _transformer(name: str, options: str) -> Architecture:
    folder = _FOLDERS.get(name, name.lower())
    module = f"transformers.models.{folder}.modeling_{folder}"
    return Architecture(
        module, f"{name}Model({name}Config({_TEXT}{options}))", "torch.randint(3, 32, (2, 6))"
    )


ARCHITECTURES = [
    *(Architecture(f"torchvision.models.{name}", build, _IMAGE) for name, build in _TORCHVISION.items()),
    *(Architecture(f"timm.models.{name}", build, _IMAGE) for name, build in _TIMM.items()),
    *(_transformer(name, options) for name, options in _TRANSFORMERS.items()),
]
