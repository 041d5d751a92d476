"""Decodes with onnxruntime-genai: python genai_side.py FOLDER THREADS PROMPT

For each count that it reads, it rewinds to the prompt and prints that many greedy tokens as JSON.
"""

import json
import sys

import onnxruntime_genai as genai

folder, threads, prompt = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
genai.disable_telemetry_events()
config = genai.Config(folder)
config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
model = genai.Model(config)
settings = genai.GeneratorParams(model)
settings.set_search_options(max_length=len(prompt) + 64)
generator = genai.Generator(model, settings)
generator.append_tokens(prompt)
for line in sys.stdin:
    generator.rewind_to(len(prompt) - 1)
    generator.append_tokens(prompt[-1:])
    for _ in range(int(line)):
        generator.generate_next_token()
    print(json.dumps(generator.get_sequence(0)[len(prompt) :].tolist()), flush=True)
