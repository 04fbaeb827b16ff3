"""Small models, tools and requests that the engine's tests share."""

import json
import shutil

import jsonschema
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cgen.core.batch import Batch
from cgen.core.blocks import num_blocks_for
from cgen.core.sample import Draw

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = Draw(0, 0, 1, 0, (0, 0, 0), needs_logits=True)


def tool(name, description="", **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


WEATHER = tool("get_weather", "Current weather in a city.", city={"type": "string", "maxLength": 20})
FAN = tool(
    "set_fan", "Set the fan.", speed={"enum": ["low", "high"]}, hours={"type": "integer", "minimum": 1, "maximum": 9}
)


def ask(text):
    return [{"role": "user", "content": text}]


def assert_valid(reply, tools):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    for call in reply.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])


def save(folder, tokenizer, model_type="llama", dtype=torch.bfloat16, shard_size="1GB", **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **sizes | tokens | {"initializer_range": 0.2} | settings)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms of one and biases of zero would hide their own faults
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)
    return folder


def edited(source, folder, edit, file="config.json"):
    """A copy of a checkpoint after `edit` has changed one of its JSON files in place."""
    shutil.copytree(source, folder)
    settings = json.loads((folder / file).read_text())
    edit(settings)
    (folder / file).write_text(json.dumps(settings))
    return folder


def logits(runner, tokens):
    rows, num_tables = np.arange(len(tokens), dtype=np.int32), runner.tables.num_all
    table = np.arange(num_tables * num_blocks_for(len(tokens)), dtype=np.int32).reshape(num_tables, 1, -1)
    batch = Batch(np.array(tokens, np.int32), rows, np.array([0, len(tokens)], np.int32), table, rows)
    outcomes = runner.choose(runner.read(batch), [None] * len(tokens), [GREEDY] * len(tokens))
    return torch.from_numpy(np.array([outcome.logits for outcome in outcomes]))
