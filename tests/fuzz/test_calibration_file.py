"""Seeded faults in a calibration file's records."""

import json

from tests.fuzz.mutations import fuzz
from tests.support.tiny_models import save_model
from tokenplane_engine.building.calibration.sample_file import read_passages, sample_windows
from tokenplane_engine.models.loading import open_tokenizer
from tokenplane_engine.text.chat import ChatTemplate

CHAT = {
    "messages": [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": [{"type": "text", "text": "Hi"}]},
    ],
    "tools": [{"type": "function", "function": {"name": "add"}}],
}


def test_faulty_records_work_or_are_refused(count, tmp_path):
    tokenizer = open_tokenizer(save_model(tmp_path))
    template = ChatTemplate(tmp_path, tokenizer)
    path = tmp_path / "sample.json"
    path.write_text(json.dumps([{"text": "word " * 500}, CHAT]))
    outcomes = fuzz(path, lambda: sample_windows(path, read_passages(path), tokenizer, template, 64), 2 * count)
    assert outcomes["worked"]
    assert outcomes["refused"]
