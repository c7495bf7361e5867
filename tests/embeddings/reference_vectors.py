"""Run by the peer's Python: reference_vectors.py CHECKPOINT. Texts in, and transformers' ids and mean vectors out."""

import json
import sys

import torch
import transformers

tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModel.from_pretrained(sys.argv[1], dtype=torch.float32)
ids = [tokenizer(text, truncation=True)["input_ids"] for text in json.load(sys.stdin)]
with torch.inference_mode():
    vectors = [model(torch.tensor([each])).last_hidden_state[0].mean(0) for each in ids]
json.dump({"ids": ids, "vectors": [(vector / vector.norm()).tolist() for vector in vectors]}, sys.stdout)
