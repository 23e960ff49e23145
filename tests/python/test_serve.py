"""`kiln serve`, driven by the official client."""

import base64
import contextlib
import json
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from serving import SMOL, kiln, serve, tiny_model, wait_until

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}}
CITY |= {"required": ["city"], "additionalProperties": False}
WEATHER = {"name": "weather", "description": "Today's weather", "parameters": CITY, "strict": True}
TOOLS = [{"type": "function", "function": WEATHER}]
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    large: bool


@pytest.fixture(scope="module")
def smol():
    with serve(SMOL, "--context", 512) as server:
        yield server


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"))


def chat(server, messages=FRANCE, **options):
    options = {"temperature": 0, "max_tokens": 8} | options
    return server.client.chat.completions.create(model="any", messages=messages, **options)


def complete(server, prompt, **options):
    return server.client.completions.create(model="any", prompt=prompt, **options)


def test_chat_whole_and_streamed(smol):
    whole = chat(smol)
    text = whole.choices[0].message.content
    assert "Paris" in text and whole.model == SMOL
    chunks = list(chat(smol, stream=True))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert not any(chunk.usage for chunk in chunks)
    *_, last = chat(smol, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert [model.id for model in smol.client.models.list()] == [SMOL]
    assert smol.client.models.retrieve(SMOL).id == SMOL
    assert "France" not in smol.log.read_text()


def test_text_and_logprobs_are_those_of_transformers(smol):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompt = tokenizer("one two one two one", return_tensors="pt")
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(**prompt, max_new_tokens=6, repetition_penalty=1.8, **options)
    ids = made.sequences[0, prompt.input_ids.shape[1] :]
    options = {"temperature": 0, "logprobs": 3, "extra_body": {"repetition_penalty": 1.8}}
    choice = complete(smol, "one two one two one", max_tokens=6, **options).choices[0]
    assert choice.text == tokenizer.decode(ids) and choice.finish_reason == "length"
    exact = torch.cat(made.logits).log_softmax(-1)
    assert choice.logprobs.token_logprobs == pytest.approx(exact[range(6), ids].tolist(), abs=0.1)
    tops = [list(top.values()) for top in choice.logprobs.top_logprobs]
    assert np.array(tops) == pytest.approx(exact.topk(3).values.numpy(), abs=0.1)

    choice = chat(smol, logprobs=True, top_logprobs=2).choices[0]
    entries = choice.logprobs.content
    assert (
        bytes(sum((entry.bytes for entry in entries), []))
        .decode()
        .startswith(choice.message.content)
    )
    assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in entries)


def test_completions_stop_echo_and_penalties(smol):
    options = {"temperature": 0, "max_tokens": 8}
    assert complete(smol, "1, 2, 3,", **options).choices[0].text == " 4, 5, 6"
    chunks = list(complete(smol, "1, 2, 3,", stop=["5, 6", "4, 7"], stream=True, **options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 4, "
    assert chunks[-1].choices[0].finish_reason == "stop"
    both = complete(smol, ["1, 2, 3,", "a, b, c,"], echo=True, n=2, **options).choices
    assert [choice.text[:10] for choice in both] == 2 * ["1, 2, 3, 4"] + 2 * ["a, b, c, d"]
    for penalty in ("presence_penalty", "frequency_penalty"):
        assert (
            complete(smol, "1, 2, 3,", **options, **{penalty: 99}).choices[0].text.count(",") == 1
        )
    [token] = json.loads(smol.call("/tokenize", {"content": " cat"})[1])["tokens"]
    assert complete(smol, [token], logit_bias={token: 100}, **options).choices[0].text == 8 * " cat"


def test_responses(smol):
    options = {"model": "any", "input": FRANCE[0]["content"], "temperature": 0}
    whole = smol.client.responses.create(**options, max_output_tokens=8)
    assert whole.output_text == chat(smol).choices[0].message.content
    with smol.client.responses.stream(**options, text_format=Capital) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert final.output_parsed.city == "Paris" and "".join(deltas) == final.output_text

    options |= {"tools": [{"type": "function", **WEATHER}]}
    with smol.client.responses.stream(
        **options, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        [call] = stream.get_final_response().output
    assert call.name == "weather" and json.loads(call.arguments)["city"] in ("Paris", "Rome")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    options["input"] = [*FRANCE, call.model_dump(exclude={"parsed_arguments"}), result]
    after = smol.client.responses.create(**options, max_output_tokens=2)
    assert after.status == "incomplete" and after.usage.input_tokens_details.cached_tokens >= 64


def test_json_schema_and_tool_calls(smol):
    parsed = smol.client.chat.completions.parse(
        model="any", messages=FRANCE, response_format=Capital, temperature=0
    )
    assert parsed.choices[0].message.parsed.city == "Paris"
    choice = {"type": "function", "function": {"name": "weather"}}
    options = {"model": "any", "messages": FRANCE, "tools": TOOLS, "tool_choice": choice}
    with smol.client.chat.completions.stream(**options) as stream:
        [reply] = stream.get_final_completion().choices
    [call] = reply.message.tool_calls
    assert reply.finish_reason == "tool_calls" and not reply.message.content
    assert call.function.parsed_arguments["city"] in ("Paris", "Rome")
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    after = chat(smol, [*FRANCE, reply.message, result], tools=TOOLS, tool_choice="none")
    assert after.choices[0].message.content and not after.choices[0].message.tool_calls


@pytest.mark.parametrize(
    "call",
    [
        '<tool_call>\n{"name": "{{ f.name }}", '
        '"arguments": {{ f.arguments | tojson }}}\n</tool_call>',
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        "<reponame>{{ f.name }}<filename>{{ f.arguments | tojson }}",
    ],
)
def test_calls_are_written_as_the_template_writes_them(tmp_path, call):
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    with serve(tiny_model(tmp_path, template), "--sequences", 1, "--step-tokens", 1) as server:
        options = {
            "tools": TOOLS,
            "max_tokens": 200,
            "logprobs": True,
            "parallel_tool_calls": False,
        }
        [reply] = chat(server, tool_choice="required", **options).choices
        [made] = reply.message.tool_calls
        call = call.replace("{{ f.name }}", "weather")
        call = call.replace("{{ f.arguments | tojson }}", made.function.arguments)
        assert "".join(entry.token for entry in reply.logprobs.content[:-1]) == call
        # Left to itself, a random model only talks. Once it opens a call, it must finish it.
        assert chat(server, **options).choices[0].message.tool_calls is None
        if call.startswith("<reponame>"):
            [reply] = chat(server, logit_bias={4: 100}, **options).choices
            assert reply.message.tool_calls[0].function.name == "weather"


def test_embeddings_are_those_of_transformers():
    import torch
    from transformers import AutoModel, AutoTokenizer

    texts = ["A kiln fires clay.", "Ünïcode, and a rather longer sentence than the first."]
    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    means = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in texts]
    exact = torch.nn.functional.normalize(torch.stack(means)).detach().numpy()
    with serve(MINILM) as server:
        create = server.client.embeddings.create
        found = create(model="any", input=texts)
        assert np.array([item.embedding for item in found.data]) == pytest.approx(exact, abs=2e-3)
        assert found.usage.prompt_tokens == sum(map(len, tokenizer(texts).input_ids))
        [floats] = create(
            model="any", input=tokenizer(texts[0]).input_ids, encoding_format="float"
        ).data
        [packed] = create(model="any", input=texts[0], encoding_format="base64").data
        assert np.frombuffer(base64.b64decode(packed.embedding), "<f4").tolist() == floats.embedding
        with pytest.raises(openai.BadRequestError, match=r"has 602 tokens.* holds \d+"):
            create(model="any", input="word " * 600)
        with pytest.raises(openai.BadRequestError, match="384"):
            create(model="any", input="word", dimensions=8)
        with pytest.raises(openai.BadRequestError, match="generate"):
            chat(server)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "seed": 7}])
def test_a_reply_is_the_same_alone_among_others_and_cached(smol, sampling):
    story = (
        f"Story {len(sampling)}. " + "The potter shaped the clay, and fired it in the kiln. " * 7
    )

    def ask(prompt):
        made = complete(smol, prompt, max_tokens=6, logprobs=1, **sampling)
        return made.choices[0], made.usage.prompt_tokens_details.cached_tokens

    (alone, cold), (again, warm) = ask(story), ask(story)
    assert cold < 8 and warm >= 64 and again == alone
    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(ask, [story if at == 16 else f"{at} is" for at in range(32)]))
    assert together[16][0] == alone


def test_a_second_turn_reads_only_what_is_new(smol):
    messages = [{"role": "user", "content": "Count these: " + "apple pear " * 50}]
    first = chat(smol, messages)
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, *FRANCE]
    before = smol.metric("computed_tokens_total")
    second = chat(smol, messages, max_tokens=1).usage
    assert second.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    new = second.prompt_tokens - first.usage.total_tokens
    assert smol.metric("computed_tokens_total") - before == new + 1


def test_requests_that_outgrow_the_cache_are_resumed_unchanged(tiny):
    with serve(tiny, "--context", 256, "--cache-tokens", 320, "--step-tokens", 32) as server:

        def ask(seed):
            prompt = [*range(100, 170), *range(seed, 9 * seed)]
            options = {"max_tokens": 110, "seed": seed, "extra_body": {"ignore_eos": True}}
            made = complete(server, prompt, **options)
            assert made.usage.completion_tokens == 110
            return made.choices[0].text

        alone = list(map(ask, range(8)))
        assert server.metric("preemptions_total") == 0
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(ask, range(8))) == alone
        assert server.metric("preemptions_total") > 0 == server.metric("cache_pages_in_use")
        copies = complete(server, "a", n=3, seed=1).choices
        assert len({choice.text for choice in copies}) == 3


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"n": 0}, "`n`"),
        ({"n": 10**9}, "`n`"),
        ({"max_tokens": 0}, "one token"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"49152": 1}}, "49152"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [3]}, "function"),
        ({"messages": []}, "message"),
        ({"messages": [7]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text"),
        ({"messages": [{"role": "user", "content": "a " * 600}]}, r"has 6\d\d tokens.* holds 512"),
        ({"response_format": {"type": "json_schema", "schema": {"uniqueItems": True}}}, "unique"),
    ],
)
def test_what_is_not_honoured_is_refused(smol, extra, named):
    with pytest.raises(openai.BadRequestError, match=named) as refusal:
        chat(smol, extra_body=extra)
    assert refusal.value.type == "invalid_request_error"


def test_access_is_guarded(tiny):
    page = "http://localhost:3000"
    options = ["--api-key", "secret", "--allow-host", "kiln.test", "--allow-origin", page]
    with serve(tiny, *options, "--max-body", 1000, "--sequences", 1) as server:
        key = {"Authorization": "Bearer secret"}
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer secre"}, 401),
            (key, 200),
            (key | {"Host": "rebound.test:80"}, 403),
            (key | {"Host": "localhost.rebound.test"}, 403),
            (key | {"Host": "KILN.test:80"}, 200),
            (key | {"Host": "[::1]:80"}, 200),
            (key | {"Origin": "http://localhost:3001"}, 403),
            (key | {"Origin": page}, 200),
        ]:
            assert server.call("/v1/models", headers=headers)[0] == status, headers
        asked = {"Origin": page, "Access-Control-Request-Headers": "authorization"}
        with contextlib.closing(server.send("/v1/completions", None, asked, "OPTIONS")) as call:
            allowed = call.getresponse().headers
        assert allowed["Access-Control-Allow-Origin"] == page
        assert allowed["Access-Control-Allow-Headers"] == "authorization"
        assert server.call("/health")[0] == 200
        for path, body, status in [
            ("/v1/completions", {"prompt": "a" * 1000}, 413),
            ("/x", {}, 404),
        ]:
            found, text = server.call(path, body, key)
            assert found == status and json.loads(text)["error"]["message"]
        taken = kiln("serve", tiny, "--port", server.port)
        assert taken.returncode == 1 and str(server.port) in taken.stderr


def test_a_full_queue_a_client_that_leaves_and_a_graceful_stop(smol):
    with serve(SMOL, "--context", 512, "--queue", 1) as server:
        calls = [server.send("/v1/completions", ENDLESS | {"n": 32, "stream": True})]
        wait_until(lambda: server.metric("requests_running") == 32)
        calls.append(server.send("/v1/completions", ENDLESS))
        wait_until(lambda: server.metric("requests_waiting") == 1)
        with pytest.raises(openai.RateLimitError):
            chat(server)
        for call in calls:
            call.close()
        server.wait_for_idle()
        assert server.metric("generated_tokens_total") < 32 * 250

        stream = complete(server, "1, 2,", max_tokens=30, temperature=0, stream=True)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(20) == 0


def test_five_thousand_mixed_calls_leak_nothing(tiny):
    def one(seed):
        dice = random.Random(seed)
        prompt = [dice.randrange(3)] * dice.randrange(100) + [dice.randrange(49152)]
        body = {"prompt": prompt, "max_tokens": 3, "temperature": seed % 2, "stream": seed % 3 == 0}
        match dice.randrange(8):
            case 0:
                with contextlib.closing(server.send("/v1/completions", body | ENDLESS)) as call:
                    assert not body["stream"] or call.getresponse().readline()
                return
            case 1:
                body, status = json.dumps(body).encode()[: dice.randrange(40)], 400
            case 2:
                body, status = body | {"prompt": "word " * 300}, 400
            case 3:
                wrong = dice.choice([-1, 1e99, "x", [[], {}], {"a": 1}])
                body, status = body | {dice.choice(["n", "logprobs", "echo"]): wrong}, 400
            case _:
                status = 200
        assert server.call("/v1/completions", body)[0] == status

    def resident_after(seeds):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(one, seeds))
        server.wait_for_idle()
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        # Pages of files come and go as the system likes.
        return int(re.search(r"RssAnon:\s*(\d+) kB", status)[1])

    with serve(tiny, "--context", 256, "--threads", 1) as server:
        # A row of logits takes memory from its first use, so the largest step comes first.
        complete(server, [1], n=32, max_tokens=30, temperature=1)
        early, late = resident_after(range(1000)), resident_after(range(1000, 5000))
        print(f"resident: {early} kB after 1,000 calls, {late} kB after 5,000")
        assert late - early < 4096
        assert server.log.read_text().count("\n") == 1
