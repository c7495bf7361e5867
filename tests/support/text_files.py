"""Tokenizers and chat templates on the small vocabulary."""

from support.vocabulary import CHATML, add_vocabulary, write_metadata

from mobile_llm.text.chat_template import ChatTemplate
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.weights.gguf_file import GGUFFile

_PROPERTIES = {
    "city": {"type": "string", "description": "A name, as in <Oslo> or [Lima]"},
    "days": {"type": "integer", "description": "How many"},
    "exact": {"type": "boolean", "description": "No rounding"},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Labels"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's forecast", "parameters": _PARAMETERS}}
]


def open_template(folder, source=CHATML, **options):
    """(ChatTemplate, Tokenizer), with `add_vocabulary`'s options."""
    path = write_metadata(folder / "vocabulary.gguf", lambda writer: add_vocabulary(writer, template=source, **options))
    with GGUFFile(path) as file:
        tokenizer = Tokenizer(file)
        return ChatTemplate(file, tokenizer), tokenizer
