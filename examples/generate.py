"""Streams a language model's reply: python generate.py MODEL PROMPT"""

import sys

import tensorkiln

model = tensorkiln.LanguageModel(sys.argv[1])
for piece in model.stream(sys.argv[2], max_tokens=64, temperature=0):
    print(piece, end="", flush=True)
print()
