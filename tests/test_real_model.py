"""Opt-in: a real OpenAI-compatible server on this machine. CONTRIBUTING.md says how to run it."""

import os

import pytest

from tests.support.install import Up

URL = os.environ.get("REAL_MODEL_URL", "http://127.0.0.1:8000/v1")
MODEL = os.environ.get("REAL_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")


@pytest.mark.real_model
@pytest.mark.timeout(600)
def test_a_real_model_answers_streams_and_remembers(tmp_path):
    with Up(tmp_path, "--hosts", "1") as up:
        admin = up.install(None).admin
        admin.cli(
            "provider",
            "add",
            "real",
            "--kind",
            "openai",
            "--base-url",
            URL,
            "--model",
            MODEL,
            "--max-output-tokens",
            40,
        )
        agent = admin.agent(persona="You answer in one short sentence.")

        first = admin.json("run", agent, "My cat is called Miso. Say hello to her.")
        assert "Miso" in first["output"] and first["usage"]["output_tokens"] and first["usage"]["cost_usd"] is None
        assert "Miso" in admin.cli("run", agent, "What is my cat called?", "--session", first["session"]).out

        messages = [{"role": "user", "content": "What is the capital of Italy?"}]
        chunks = admin.openai().chat.completions.create(model=agent, messages=messages, stream=True)
        assert "Rome" in "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
