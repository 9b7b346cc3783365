"""The real lm-eval scores short answers over the server, with a chat template, and gets transformers' scores."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tests.support.server_process import Server

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LM_EVAL = Path(os.environ.get("LM_EVAL_VENV", ROOT / ".venv-lm-eval")).resolve() / "bin/lm_eval"
QUESTIONS = {
    "What is the capital of France? Answer in one word.": ["Paris", "London", "Paris."],
    "What is 2 + 2? Give only the number.": ["4", "5", "four"],
    "Is the sky blue? Answer yes or no.": ["Yes", "No", "Yes."],
    "Which animal barks? Answer in one word.": ["Dog", "Cat", "A dog."],
    "Name the largest planet.": ["Jupiter", "Mars", "The largest planet is Jupiter."],
}


def write_task(folder):
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS.items()]
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "short_answers",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "short_answers.yaml").write_text(json.dumps(task))  # JSON is YAML.


def transformers_scores():
    """Return each answer's log-likelihood, and how many answers the end token would follow."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    scores, endings = {}, 0
    for question, choices in QUESTIONS.items():
        messages = [{"role": "user", "content": question}]
        context = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        start = len(tokenizer.encode(context.rstrip()))  # lm-eval scores the context's last line break with the answer.
        for choice in choices:
            ids = tokenizer.encode(context + choice)
            with torch.no_grad():
                logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
            scores[question, choice] = sum(float(logprobs[at - 1, ids[at]]) for at in range(start, len(ids)))
            endings += int(logprobs[-1].argmax()) == tokenizer.eos_token_id
    return scores, endings


def test_lm_eval_gets_the_log_likelihoods_of_transformers(tmp_path):
    assert LM_EVAL.exists(), "`make test-slow` installs lm-eval"
    write_task(tmp_path)
    with Server(tmp_path, MODEL) as server:
        arguments = f"model={MODEL},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
        command = [LM_EVAL, "--model", "local-completions", "--model_args", arguments, "--apply_chat_template"]
        command += ["--tasks", "short_answers", "--include_path", tmp_path, "--log_samples", "--output_path", "out"]
        env = os.environ | {"no_proxy": "127.0.0.1", "HF_DATASETS_OFFLINE": "1"}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    (samples,) = (tmp_path / "out").glob("*/samples_*.jsonl")
    scores = {}
    for sample in map(json.loads, samples.read_text().splitlines()):
        for choice, (score, _) in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
            scores[sample["doc"]["question"], choice] = float(score)
    expected, endings = transformers_scores()
    print(f"The end token follows {endings} of {len(expected)} answers.")
    print(f"The largest difference is {max(abs(scores[key] - expected[key]) for key in expected):.5f}.")
    assert endings
    assert scores == pytest.approx(expected, abs=0.03)
