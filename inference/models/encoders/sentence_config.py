"""What a sentence-transformers model's files say of how its embeddings are made."""

import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from shardwork.connectors.errors import SetupError
from shardwork.inference.models.checkpoint import FileLookup, differing, read_json

# In the order in which their vectors are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")
_PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
_HARMLESS_TRANSFORMER_KEYS = {
    "max_seq_length",
    "do_lower_case",
    "unpad_inputs",
    *_PLAIN_TRANSFORMER,
}
_PLAIN_MODULE = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}


class DenseModule(NamedTuple):
    """A linear layer after the pooling."""

    folder: str
    activation: str


@dataclass(frozen=True)
class SentenceConfig:
    """How a model's token vectors become one."""

    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    after_pooling: tuple[DenseModule | None, ...] = ()
    """None is a normalisation."""
    prompt: str = ""
    max_tokens: int | None = None
    lower_case: bool = False
    dimensions: int | None = None


def read_sentence_config(files: FileLookup, config: dict[str, Any]) -> SentenceConfig:
    """The model's own, or what sentence-transformers gives a plain one. Raises SetupError."""
    if not (path := files("modules.json")):
        is_causal = (config.get("architectures") or [""])[0].endswith("ForCausalLM")
        is_causal = is_causal and config.get("is_causal", True)
        return SentenceConfig(("lasttoken",) if is_causal else ("mean",))
    try:
        modules = [(one["type"], one["path"]) for one in json.loads(path.read_bytes())]
        return _of_modules(files, modules)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise SetupError(
            f"backend.model: its sentence-transformers files are damaged: {error!r}"
        ) from error


def _of_modules(files: FileLookup, modules: list[tuple[str, str]]) -> SentenceConfig:
    kinds = [
        kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        for kind, _ in modules
    ]
    if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"}:
        _refuse(f"the modules {', '.join(kinds)}")
    if modules[0][1]:
        _refuse(f"its transformer in the folder {modules[0][1]}")
    transformer = read_json(files, "sentence_bert_config.json")
    unknown = [key for key in transformer.keys() - _HARMLESS_TRANSFORMER_KEYS if transformer[key]]
    if unusual := unknown + differing(transformer, _PLAIN_TRANSFORMER):
        _refuse(f"{unusual[0]} in sentence_bert_config.json")
    about = read_json(files, "config_sentence_transformers.json")
    default_prompt = about.get("default_prompt_name")
    return replace(
        _pooling(_module_config(files, modules[1][1])),
        after_pooling=tuple(
            _after_pooling(files, kind, folder)
            for kind, (_, folder) in zip(kinds[2:], modules[2:], strict=True)
        ),
        prompt=about["prompts"][default_prompt] if default_prompt else "",
        max_tokens=transformer.get("max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case")),
        dimensions=about.get("truncate_dim"),
    )


def _pooling(config: dict[str, Any]) -> SentenceConfig:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if unknown := set(modes).difference(_POOLING_FLAGS.values()):
        _refuse(f"the pooling {unknown.pop()}")
    return SentenceConfig(modes, config.get("include_prompt", True))


def _after_pooling(files: FileLookup, kind: str, folder: str) -> DenseModule | None:
    is_dense = kind == "Dense"
    config = (
        _module_config(files, folder) if is_dense else read_json(files, f"{folder}/config.json")
    )
    if unusual := differing(config, _PLAIN_MODULE):
        _refuse(f"{unusual[0]} in {folder}")
    if not is_dense:
        return None
    activation = config.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.") or activation.rpartition(".")[2] not in _ACTIVATIONS:
        _refuse(f"the activation {activation}")
    return DenseModule(folder, activation.rpartition(".")[2])


def _module_config(files: FileLookup, folder: str) -> dict[str, Any]:
    if config := read_json(files, f"{folder}/config.json"):
        return config
    raise SetupError(f"backend.model: modules.json names {folder}, which has no config.json.")


def _refuse(what: str) -> NoReturn:
    raise SetupError(
        f"backend.model: this sentence-transformers model has {what}, which the torch backend "
        "cannot follow. The python backend can run any model."
    )
