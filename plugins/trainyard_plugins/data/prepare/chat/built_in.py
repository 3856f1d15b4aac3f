"""The chat templates that data.chat_template knows by name."""

from trainyard_plugins.data.tokenizers import PLAIN_CHAT_TEMPLATE

ALPACA_INPUT = "\n\n### Input:\n"
# The prompt of Stanford Alpaca (Taori et al., 2023), whose first sentence depends on whether there is an input.
_ALPACA = (
    "{% if messages[0].role != 'system' %}"
    "{{ 'Below is an instruction that describes a task' }}"
    "{% if '\\n\\n### Input:\\n' in messages[0].content %}"
    "{{ ', paired with an input that provides further context' }}"
    "{% endif %}"
    "{{ '. Write a response that appropriately completes the request.' }}"
    "{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content }}"
    "{% elif message.role == 'assistant' %}{{ '\\n\\n### Response:\\n' + message.content + eos_token }}"
    "{% else %}{{ '\\n\\n### Instruction:\\n' + message.content }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\n### Response:\\n' }}{% endif %}"
)
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def built_in_template(name: str, opens_texts: bool) -> str:
    """`opens_texts` says that the tokenizer puts its start token before any text."""
    if name == "alpaca":
        return "{{ bos_token }}" + _ALPACA if opens_texts else _ALPACA
    return _CHATML if name == "chatml" else PLAIN_CHAT_TEMPLATE
