"""A program that runs llama.cpp's converter on many models. It imports the `gguf` package that comes with that.

That folder must be on its path. Its input is a JSON list of jobs, which `llama_cpp_tools.convert` describes.
"""

import json
import sys
from pathlib import Path

import conversion
import gguf
import torch


def write_byte_vocabulary(self):
    """The converter knows only published tokenizers, so this stands in for that one step on a tiny model."""
    tokenizer = json.loads((self.dir_model / "tokenizer.json").read_text())
    plain, added = list(tokenizer["model"]["vocab"]), [token["content"] for token in tokenizer["added_tokens"]]
    plain[plain.index("ÿ")] = "ab"  # A file must have a merge, and no text has the byte 255.
    writer = self.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(plain + added)
    writer.add_token_types([gguf.TokenType.NORMAL] * len(plain) + [gguf.TokenType.CONTROL] * len(added))
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(len(plain))
    writer.add_eos_token_id(len(plain) + 1)


def convert(folder, out, file_type, tiny=False, no_mtp=False, **options):
    folder = Path(folder)
    settings = conversion.ModelBase.load_hparams(folder, is_mistral_format=False)
    converter = conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))
    converter.no_mtp = no_mtp  # Its command line sets this on the class too.
    if tiny:
        conversion.base.TextModel.set_vocab = converter.set_vocab = write_byte_vocabulary
        for inner in vars(converter).values():  # Mistral 3's hands its work to one of these.
            if isinstance(inner, type):
                inner.set_vocab = write_byte_vocabulary
    with torch.inference_mode():
        converter(folder, gguf.LlamaFileType[file_type], Path(out), **options).write()


if __name__ == "__main__":
    for job in json.load(sys.stdin):
        print(job, file=sys.stderr)
        convert(**job)
