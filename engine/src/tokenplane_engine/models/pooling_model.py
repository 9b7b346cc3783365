"""Reads an embedding model or a cross-encoder: its graph, its tensors, its tokenizer and its pooling."""

from pathlib import Path

import attrs

from tokenplane import Capabilities, InvalidInputError, UnsupportedError, checks
from tokenplane_engine.checkpoints.engine_folder import read_engine
from tokenplane_engine.checkpoints.quantize import refuse_second_rounding
from tokenplane_engine.checkpoints.safetensors_reader import read_checkpoint
from tokenplane_engine.checkpoints.sentence_transformers import MODULES, SentenceConfig, read_sentence_config
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.files import read_json
from tokenplane_engine.graph.recording import FINAL_HIDDEN, Graph
from tokenplane_engine.graph.uncached import without_cache
from tokenplane_engine.models.encoders.bert import Bert
from tokenplane_engine.models.loading import check_shapes, read_model, tokenizer_rule
from tokenplane_engine.models.tasks import OUTPUT, Task, read_encoder
from tokenplane_engine.text.plain_tokenizer import PlainTokenizer


@attrs.frozen(kw_only=True, eq=False)
class PoolingModel:
    """A model that has been checked, and whose weights have not been loaded."""

    task: Task
    graph: Graph
    weights: dict[str, Weight]
    """Under the names, and in the forms, in which the kernels take them."""
    tokenizer: PlainTokenizer
    sentences: SentenceConfig
    """Its `modes` are never empty."""
    vocab_size: int
    max_length: int
    """The most tokens that the network can take. The model may have been trained on fewer."""
    token_types: int = 1
    padding_id: int | None = None
    """The id from which learnt positions count, if they do not count from 0."""

    @property
    def width(self) -> int:
        """The numbers in an embedding. A score is one."""
        if self.sentences.dense:
            return len(self.sentences.dense[-1].weight)
        return self.graph.outputs[OUTPUT].width * len(self.sentences.modes)

    @property
    def trained_length(self) -> int:
        """The length at which sentence-transformers would cut a text."""
        stated = self.sentences.max_length or self.tokenizer.settings.get("model_max_length")
        return min(int(stated), self.max_length) if checks.is_number(stated) and stated >= 1 else self.max_length


def read_pooling_model(folder: Path, capabilities: Capabilities, quantization: str | None) -> PoolingModel:
    """Check the folder of a model whose task is to embed or to score."""
    if not folder.is_dir() or read_engine(folder):
        raise UnsupportedError(f"{folder} does not say how it pools: an embedding model runs from its checkpoint")
    sentences = read_sentence_config(folder)
    if encoder := read_encoder(folder):
        model = _encoder(folder, *encoder, sentences)
    else:
        model = _decoder(folder, sentences, capabilities)
    refuse_second_rounding(model.weights, quantization)
    _check_pooling(folder, model)
    return model


def _encoder(folder: Path, network: Bert, graph: Graph, sentences: SentenceConfig) -> PoolingModel:
    shapes = network.name_parameters()
    stored = {network.our_name(name): tensor for name, tensor in read_checkpoint(folder).items()}
    found = {
        name: Weight(shape=tensor.shape, dtype=tensor.dtype, load=tensor.array())
        for name, tensor in stored.items()
        if name in shapes  # The others are heads for other tasks.
    }
    check_shapes(folder, found, shapes)
    config = network.config
    checks.require(config.max_length > 0, f"max_position_embeddings in {folder} leaves no position for a token")
    has_pooling = bool(sentences.modes)
    if network.scores and has_pooling:
        raise UnsupportedError(f"{folder / MODULES} pools the states of a cross-encoder, which is not supported")
    if not has_pooling:
        sentences = attrs.evolve(sentences, modes=("cls",) if network.scores else ("mean",))
    return PoolingModel(
        task="score" if network.scores else "embed",
        graph=graph,
        weights=graph.weights(found),
        tokenizer=PlainTokenizer(folder, network.tokenizer_rule, lower_case=sentences.lower_case),
        sentences=sentences,
        vocab_size=config.vocab_size,
        max_length=config.max_length,
        token_types=config.type_vocab_size,
        padding_id=network.padding_id,
    )


def _decoder(folder: Path, sentences: SentenceConfig, capabilities: Capabilities) -> PoolingModel:
    own_code = read_json(folder / "config.json").get("auto_map")
    if isinstance(own_code, dict) and "AutoModel" in own_code:  # Often that code lets a token see the later ones.
        raise UnsupportedError(
            f"auto_map in {folder / 'config.json'} is not supported: this model embeds with code of its own, which is "
            'never run. To generate text with it, open it with runner="generate"'
        )
    if not sentences.modes:
        sentences = attrs.evolve(sentences, modes=("lasttoken",), normalize=True)
    # An embedding model is often saved without the LM head, which is not used.
    files = read_model(folder, tie_word_embeddings=True).fitted(attrs.evolve(capabilities, tensor_parallel_size=1))
    model = files.description
    graph = without_cache(model.graph, OUTPUT, model.graph.marks[FINAL_HIDDEN])
    limits = [model.max_length, model.short_context, *(cache.window for cache in model.kv_caches)]
    return PoolingModel(
        task="embed",
        graph=graph,
        weights=graph.weights(files.tensors),
        tokenizer=PlainTokenizer(folder, tokenizer_rule(folder), lower_case=sentences.lower_case),
        sentences=sentences,
        vocab_size=model.vocab_size,
        max_length=min(limit for limit in limits if limit),
    )


def _check_pooling(folder: Path, model: PoolingModel) -> None:
    width = model.graph.outputs[OUTPUT].width * len(model.sentences.modes)
    for dense in model.sentences.dense:
        if dense.weight.shape[1] != width:
            raise InvalidInputError(f"a Dense module in {folder} takes {dense.weight.shape[1]} numbers, not {width}")
        width = len(dense.weight)
