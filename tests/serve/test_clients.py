"""OpenAI's and Anthropic's own clients against `trainready serve`."""

import json

import anthropic
import httpx
import openai
import pytest

from tests.serve.conftest import served, serving_user
from tests.serve.tiny import TEMPLATE, write_model

ASKED = [{"role": "user", "content": "Weather?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OSLO = {"city": "Oslo"}
RESULT = "rain " * 40  # a token a letter


def gpt(server, key=None):
    direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key or server.api_key, http_client=direct)


def claude(server, **login):
    direct = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    return anthropic.Anthropic(
        base_url=server.url, http_client=direct, **login or {"api_key": server.api_key}
    )


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    user = serving_user(tmp_path_factory.mktemp("caller"))
    call = json.dumps({"name": "weather", "arguments": OSLO})
    write_model(user.folder / "caller.gguf", says=f"<tool_call>\n{call}\n</tool_call>")
    with served(user, "caller.gguf") as server:
        yield server


@pytest.mark.slow
def test_chat_completions(hello):
    client, request = gpt(hello), {"model": hello.model, "messages": ASKED}
    assert [model.id for model in client.models.list()] == ["my-model"]
    assert client.chat.completions.create(**request).choices[0].message.content == "Hello."
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    assert ("".join(each.delta.content or "" for each in chunks), chunks[-1].finish_reason) == (
        "Hello.",
        "stop",
    )


def test_responses(hello):
    client, request = gpt(hello), {"model": hello.model, "input": "Hi", "instructions": "Be brief."}
    assert client.responses.create(**request).output_text == "Hello."
    events = list(client.responses.create(**request, stream=True))
    assert [event.delta for event in events if event.type == "response.output_text.delta"] == ["Hello."]
    assert events[-1].response.output_text == "Hello."


@pytest.mark.parametrize("login", ["api_key", "auth_token"])
def test_messages(hello, login):
    client = claude(hello, **{login: hello.api_key})
    request = {"model": hello.model, "messages": ASKED, "system": "Be brief."}
    message = client.messages.create(**request, max_tokens=9)
    assert (message.content[0].text, message.stop_reason) == ("Hello.", "end_turn")
    with client.messages.stream(**request, max_tokens=9) as stream:
        assert list(stream.text_stream) == ["Hello."]
    read = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert client.messages.count_tokens(**request).input_tokens == read


def test_a_tool_call_in_chat_completions(caller):
    completions = gpt(caller).chat.completions
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    request = {"model": caller.model, "tools": [tool]}
    first = completions.create(**request, messages=ASKED)
    with completions.stream(**request, messages=ASKED) as stream:
        streamed = stream.get_final_completion()
    for choice in (*first.choices, *streamed.choices):
        (call,) = choice.message.tool_calls
        made = (choice.finish_reason, call.function.name, json.loads(call.function.arguments))
        assert made == ("tool_calls", "weather", OSLO)
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = completions.create(**request, messages=[*ASKED, first.choices[0].message, result])
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + len(RESULT)


def test_a_tool_call_in_responses(caller):
    responses = gpt(caller).responses
    request = {"model": caller.model, "tools": [{"type": "function", "name": "weather", "parameters": CITY}]}
    first = responses.create(**request, input=ASKED)
    *_, completed = responses.create(**request, input=ASKED, stream=True)
    for (call,) in (first.output, completed.response.output):
        assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", OSLO)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = responses.create(**request, input=[*ASKED, call, result])
    assert second.usage.input_tokens > first.usage.input_tokens + len(RESULT)


def test_a_tool_call_in_messages(caller):
    messages = claude(caller).messages
    request = {"model": caller.model, "max_tokens": 9, "tools": [{"name": "weather", "input_schema": CITY}]}
    first = messages.create(**request, messages=ASKED)
    with messages.stream(**request, messages=ASKED) as stream:
        streamed = stream.get_final_message()
    for message in (first, streamed):
        (call,) = message.content
        assert (message.stop_reason, call.name, call.input) == ("tool_use", "weather", OSLO)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    second = messages.create(
        **request, messages=[*ASKED, {"role": "assistant", "content": first.content}, result]
    )
    before, after = (each.usage.input_tokens + each.usage.cache_read_input_tokens for each in (first, second))
    assert after > before + len(RESULT)


def test_the_key_is_demanded(hello):
    with pytest.raises(openai.AuthenticationError):
        gpt(hello, "theirs").chat.completions.create(model=hello.model, messages=ASKED)
    with pytest.raises(anthropic.AuthenticationError):
        claude(hello, api_key="wrong").messages.create(model=hello.model, messages=ASKED, max_tokens=1)
    with httpx.Client(base_url=hello.url, trust_env=False, verify=False) as keyless:
        for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/completion", "/tokenize"):
            assert keyless.post(path, json={}).status_code == 401, path
        assert [keyless.get(path).status_code for path in ("/props", "/slots")] == [401, 401]


def test_each_home_has_its_own_key(hello, caller):
    assert hello.api_key != caller.api_key


@pytest.mark.slow
def test_a_template_for_one_system_message_serves_a_client_that_sends_several(user):
    strict = """{%- for message in messages[1:] if message.role == 'system' %}
{{- raise_exception('Only the first turn may be a system turn') }}{% endfor %}"""
    write_model(user.folder / "strict.gguf", template=strict + TEMPLATE)
    turns = [("system", "A"), ("developer", "B"), ("user", "C"), ("assistant", "D"), ("system", "E")]
    messages = [{"role": role, "content": text} for role, text in turns]
    with served(user, "strict.gguf") as server:
        answer = gpt(server).responses.create(model=server.model, instructions="Z", input=messages[1:3])
        assert answer.output_text == "Hello."
        login = {"Authorization": f"Bearer {server.api_key}"}
        url = f"{server.url}/apply-template"
        prompt = httpx.post(url, json={"messages": messages}, headers=login, trust_env=False).json()["prompt"]
    rendered = [turn.removesuffix("<|im_end|>\n") for turn in prompt.split("<|im_start|>")]
    assert rendered == ["", "system\nA\n\nB", "user\nC", "assistant\nD", "user\nE", "assistant\n"]
