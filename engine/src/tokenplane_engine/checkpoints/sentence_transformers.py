"""Reads the files in which sentence-transformers says how a model's hidden states become an embedding or a score."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import attrs
import msgspec
import numpy as np

from tokenplane import Array, InvalidInputError, UnsupportedError, checks
from tokenplane_engine.checkpoints.safetensors_reader import SINGLE, read_tensors
from tokenplane_engine.files import Folder, check_type, read_json, read_json_value

MODULES = "modules.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
MODEL_CONFIG = "config_sentence_transformers.json"

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Function = Literal["identity", "tanh", "sigmoid", "relu"]
Keys = TypeVar("Keys")

_MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""How the library stated the modes before it had `pooling_mode`. Their results are joined in this order."""
_FUNCTIONS: dict[str, Function] = {"Identity": "identity", "Tanh": "tanh", "Sigmoid": "sigmoid", "ReLU": "relu"}
_FILES_OF_MODULE = {"Pooling": ("config.json",), "Dense": ("config.json", SINGLE)}
_SUBFOLDER = re.compile(r"\w[\w.-]*")
_Length = Annotated[int, msgspec.Meta(ge=1)]


class _Module(msgspec.Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """The name of a class of the library's own, or else the whole name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _TransformerKeys(msgspec.Struct, forbid_unknown_fields=True):
    """Any other key changes how a text is tokenised or run."""

    max_seq_length: _Length | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] = "feature-extraction"
    module_output_name: Literal["token_embeddings", "scores"] = "token_embeddings"
    modality_config: dict[Literal["text"], Any] = {}
    unpad_inputs: bool | None = None


class _ModelKeys(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Length | None = None
    activation_fn: str | None = None


class _PoolingKeys(msgspec.Struct):
    pooling_mode: Mode | Annotated[list[Mode], msgspec.Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _DenseKeys(msgspec.Struct):
    in_features: _Length
    out_features: _Length
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: Literal[False] = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


@attrs.frozen(kw_only=True, eq=False)
class Dense:
    """`function(weight @ x + bias)`, applied to a pooled vector."""

    weight: Array
    bias: Array
    function: Function


@attrs.frozen(kw_only=True, eq=False)
class SentenceConfig:
    """What a folder says. The defaults stand for a folder that has none of these files."""

    modes: tuple[Mode, ...] = ()
    """How the tokens' states are pooled. It is empty if no file says."""
    include_prompt: bool = True
    """Whether the tokens of a named prompt are pooled too."""
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    dimensions: int | None = None
    """The default of `dimensions`."""
    prompts: Mapping[str, str] = attrs.Factory(dict)
    default_prompt_name: str | None = None
    max_length: int | None = None
    lower_case: bool = False
    score_function: Function = "sigmoid"


def lists_pooling(folder: Folder) -> bool:
    """Whether `modules.json` has a pooling module. A reranker that answers through its LM head has none."""
    return any(module.type.endswith("Pooling") for module in _listed_modules(folder))


def module_files(folder: Path) -> list[str]:
    """Return the files, in subfolders, of the modules that `modules.json` lists."""
    return [f"{module.path}/{name}" for module in _modules(folder) for name in _FILES_OF_MODULE.get(module.kind, ())]


def read_sentence_config(folder: Path) -> SentenceConfig:
    """Read a folder's files, and refuse whatever in them would change the output and is not honoured."""
    transformer = _read_keys(folder / TRANSFORMER_CONFIG, _TransformerKeys, optional=True)
    model = _read_keys(folder / MODEL_CONFIG, _ModelKeys, optional=True)
    prompts = {name: text or "" for name, text in model.prompts.items()}
    if model.default_prompt_name not in (None, *prompts):
        raise InvalidInputError(f"{folder / MODEL_CONFIG} has a default_prompt_name that is not among its prompts")
    config = SentenceConfig(
        dimensions=model.truncate_dim,
        prompts=prompts,
        default_prompt_name=model.default_prompt_name,
        max_length=transformer.max_seq_length,
        lower_case=transformer.do_lower_case,
        score_function=_function(model.activation_fn or _older_score_function(folder)),
    )
    for module in _modules(folder)[1:]:
        config = _with_module(config, folder, module)
    return config


def _listed_modules(folder: Folder) -> list[_Module]:
    path = folder / MODULES
    if not path.exists():
        return []
    modules: list[_Module] = check_type(str(path), read_json_value(path), list[_Module])
    return modules


def _modules(folder: Path) -> list[_Module]:
    path, modules = folder / MODULES, _listed_modules(folder)
    if modules and (modules[0].kind, modules[0].path) != ("Transformer", ""):
        raise UnsupportedError(f"{path} must start with the library's own Transformer, saved in the folder itself")
    for module in modules[1:]:
        checks.require(_SUBFOLDER.fullmatch(module.path), f"{path} names {module.path!r:.60}, which is no subfolder")
    return modules


def _with_module(config: SentenceConfig, folder: Path, module: _Module) -> SentenceConfig:
    is_pooled = bool(config.modes)
    if module.kind == "Pooling" and not is_pooled:
        path = folder / module.path / "config.json"
        keys = _read_keys(path, _PoolingKeys)
        return attrs.evolve(config, modes=_modes(keys, read_json(path)), include_prompt=keys.include_prompt)
    if module.kind == "Dense" and is_pooled and not config.normalize:
        return attrs.evolve(config, dense=(*config.dense, _read_dense(folder / module.path)))
    if module.kind == "Normalize" and is_pooled:
        return attrs.evolve(config, normalize=True)
    raise UnsupportedError(
        f"{folder / MODULES} has {module.type!r:.80}, which is not supported there: "
        "a Transformer may be followed by Pooling, then Dense modules, then Normalize"
    )


def _modes(keys: _PoolingKeys, raw: Mapping[str, Any]) -> tuple[Mode, ...]:
    if isinstance(keys.pooling_mode, str):
        return (keys.pooling_mode,)
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if raw.get(flag)]
    return tuple(keys.pooling_mode or flagged) or ("mean",)


def _read_dense(folder: Path) -> Dense:
    keys = _read_keys(folder / "config.json", _DenseKeys)
    path = folder / SINGLE
    if not path.exists():
        raise UnsupportedError(f"{path} is missing: a Dense module must be saved as safetensors, not as a pickle")
    tensors = read_tensors(path)

    def load(name: str, *shape: int) -> Array:
        checks.require(name in tensors and tensors[name].shape == shape, f"{path} has no {name} of {list(shape)}")
        return np.asarray(tensors[name].load(), np.float32)

    weight = load("linear.weight", keys.out_features, keys.in_features)
    bias = load("linear.bias", keys.out_features) if keys.bias else np.zeros(keys.out_features, np.float32)
    return Dense(weight=weight, bias=bias, function=_function(keys.activation_function))


def _older_score_function(folder: Path) -> object:
    """Return a cross-encoder's last function as `config.json` names it, where earlier releases kept it."""
    config = read_json(folder / "config.json")
    section = config.get("sentence_transformers")
    if isinstance(section, dict) and section.get("activation_fn"):
        return section["activation_fn"]
    return config.get("sbert_ce_default_activation_function") or "torch.nn.Sigmoid"


def _function(name: object) -> Function:
    package, _, class_name = str(name).rpartition(".")
    if not package.startswith("torch.nn") or class_name not in _FUNCTIONS:
        raise UnsupportedError(f"the activation {name!r:.80} is not supported: use one of {', '.join(_FUNCTIONS)}")
    return _FUNCTIONS[class_name]


def _read_keys(path: Path, keys: type[Keys], *, optional: bool = False) -> Keys:
    stated = {key: value for key, value in read_json(path, optional=optional).items() if value not in (None, {})}
    try:
        return msgspec.convert(stated, keys)
    except msgspec.ValidationError as error:
        raise UnsupportedError(f"{path} has a setting that is not supported: {error}") from None
