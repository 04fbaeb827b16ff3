import itertools

import pytest

from bench.data.packages import chat_template
from cgen_grammars import Prompter, prepare_tools

TOOLS = prepare_tools([{"name": "weather", "description": "The weather.", "parameters": {"properties": {}}}])


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def pieces_of(prompt, tokenizer):
    bounds = itertools.pairwise([0, *prompt.pieces.cuts, len(prompt.token_ids)])
    return [tokenizer.decode(prompt.token_ids[start:end]) for start, end in bounds]


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "gemma4", "gptoss", "mistral_nemo", "smollm2", "smollm3"])
@pytest.mark.parametrize("system", ["Be brief, 上海.", "/no_think"])
def test_each_message_is_one_piece(name, system, llama3_tokenizer):
    texts = ["a", "Is <|eot_id|> a 🙂?\n\nSay so."]
    messages = [message("system", system), message("user", texts[0]), message("assistant", "It is. Really.")]
    prompt = Prompter(llama3_tokenizer, chat_template(name)).render([*messages, message("user", texts[1])], TOOLS)
    pieces = pieces_of(prompt, llama3_tokenizer)
    for text in [*texts, "It is. Really."]:
        assert any(text in piece for piece in pieces)
    assert any(piece.startswith(texts[1][:8]) or piece[1:].startswith(texts[1][:8]) for piece in pieces)
    assert "Be brief" not in llama3_tokenizer.decode(prompt.token_ids[: prompt.pieces.num_public])
    assert "a" in llama3_tokenizer.decode(prompt.token_ids[prompt.pieces.num_opening])


def test_tools_inside_the_first_question_are_a_piece_of_their_own(llama3_tokenizer):
    prompter = Prompter(llama3_tokenizer)
    prompt = prompter.render([message("user", "Rain?")], TOOLS)
    assert llama3_tokenizer.decode(prompt.token_ids[prompt.pieces.num_public :]).startswith("Rain?<|eot_id|>")
    assert not prompter.render([message("user", "Rain?")], TOOLS, template_kwargs={"documents": []}).pieces.num_public
    greeted = [message("assistant", "Welcome."), message("user", "Rain?")]
    for messages in (greeted, [message("user", ""), *greeted]):
        assert prompter.render(messages, TOOLS).pieces.num_public == 0


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
@pytest.mark.parametrize(
    "source", [None, "{% for m in messages %}[{{ m.role }} {{ m.name }}] {{ m.content }}{% endfor %}"]
)
def test_a_speakers_name_reaches_the_model_once(role, source, smollm2_tokenizer):
    messages = [message("user", "Hello."), message(role, "Tea.", name="Ravi"), message("user", "Who?")]
    assert Prompter(smollm2_tokenizer, source).render(messages, ()).text.count("Ravi") == 1
