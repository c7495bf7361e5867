"""A small byte-level vocabulary and a ChatML template, for the tiny chat models that tests write."""

import gguf

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r", "Ġ a", "Ċ Ċ", "Ġ Ġ"]
END_OF_TEXT, IM_START, IM_END = range(256 + len(MERGES), 259 + len(MERGES))


def byte_tokens():
    """GPT-2's spelling of the bytes 0 to 255."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]


def add_vocabulary(writer, size=None, template=CHATML, control=(), user_defined=(), pre="gpt-2", add_bos=False):
    """Returns the tokens: the 256 bytes (id = value), the merges, ChatML's three, the given ones, padding to `size`."""
    kinds = dict.fromkeys(byte_tokens() + [pair.replace(" ", "") for pair in MERGES], gguf.TokenType.NORMAL)
    kinds |= dict.fromkeys(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *control], gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(user_defined, gguf.TokenType.USER_DEFINED)
    kinds |= {f"[PAD{index}]": gguf.TokenType.UNUSED for index in range(len(kinds), size or 0)}
    assert size in (None, len(kinds)), f"the vocabulary needs {len(kinds)} tokens"
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(list(kinds))
    writer.add_token_types([int(kind) for kind in kinds.values()])
    writer.add_token_merges(MERGES)
    writer.add_bos_token_id(END_OF_TEXT)
    writer.add_eos_token_id(IM_END)
    writer.add_add_bos_token(add_bos)
    if template is not None:
        writer.add_chat_template(template)
    return list(kinds)


def write_metadata(path, fill, architecture="llama"):
    """Writes a GGUF file with no tensors, whose metadata `fill(writer)` adds."""
    writer = gguf.GGUFWriter(path, architecture)
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
