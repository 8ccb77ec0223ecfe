"""Stands in for each coding agent: it finds its settings where that agent would, and asks the model."""

import json
import os
import re
import sys
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import tomli
import yaml

ASKED = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}


def claude(env, words):
    env = env | json.loads(Path(words[words.index("--settings") + 1]).read_text())["env"]
    assert not any(value for name, value in env.items() if name.startswith("CLAUDE_CODE_USE_"))
    url, key = env["ANTHROPIC_BASE_URL"], env["ANTHROPIC_API_KEY"] or env["ANTHROPIC_AUTH_TOKEN"]
    return f"{url}/v1/messages", key, env["ANTHROPIC_MODEL"], int(env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])


def codex(env, words):
    settings = tomli.loads(Path(env["CODEX_HOME"], "config.toml").read_text())
    provider = settings["model_providers"][settings["model_provider"]]
    assert words[:2] == [
        "-c",
        f"model_providers.{settings['model_provider']}.base_url={provider['base_url']}",
    ]
    url = f"{provider['base_url']}/{provider['wire_api']}"
    return url, env[provider["env_key"]], settings["model"], settings["model_context_window"]


def opencode(env, words):
    settings = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    name, model = settings["model"].split("/")
    options, models = settings["provider"][name]["options"], settings["provider"][name]["models"]
    return (
        f"{options['baseURL']}/chat/completions",
        options["apiKey"],
        model,
        models[model]["limit"]["context"],
    )


def hermes(env, words):
    settings = yaml.safe_load(Path(env["HERMES_HOME"], "config.yaml").read_text())["model"]
    url = env.get("CUSTOM_BASE_URL") or settings["base_url"]
    model = env.get("HERMES_INFERENCE_MODEL") or settings["default"]
    return f"{url}/chat/completions", settings["api_key"], model, settings["context_length"]


def openclaw(env, words):
    text = Path(env["OPENCLAW_CONFIG_PATH"]).read_text()
    settings = json.loads(re.sub(r"\$\{(\w+)\}", lambda found: json.dumps(env[found[1]])[1:-1], text))
    name, model = settings["agents"]["defaults"]["model"]["primary"].split("/")
    provider = settings["models"]["providers"][name]
    (context,) = (each["contextWindow"] for each in provider["models"] if each["id"] == model)
    return f"{provider['baseUrl']}/chat/completions", provider["apiKey"], model, context


def ask(agent, env, words):
    url, key, model, context = globals()[agent](env, words)
    assert url.startswith("http://127.0.0.1:")
    body = {"model": model} | ({"input": "Hi"} if url.endswith("responses") else ASKED)
    request = Request(url, json.dumps(body).encode(), {"Authorization": f"Bearer {key}"})
    with build_opener(ProxyHandler({})).open(request) as response:
        answered = '"Hello."' in response.read().decode()
    return {"answered": answered, "model": model, "context": context}


if __name__ == "__main__":
    agent, *words = sys.argv[1:]
    print(json.dumps(ask(agent, dict(os.environ), words) | {"words": words}))
    sys.exit(7 if "fail" in words else 0)
