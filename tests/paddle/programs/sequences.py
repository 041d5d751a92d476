"""Run the models that read a LoD through `paddle.inference`: `python sequences.py FOLDER RESULTS.npz`.

../fixtures/sequences/results.npz is what paddlepaddle 2.6.2 wrote.
"""

import json
import sys

import numpy as np
from paddle import inference

# The second has as many rows as the first, and the third has empty sequences.
FLAT = [[[0, 3, 4, 9]], [[0, 7, 9]], [[0, 0, 2, 2, 6, 6]], [[0, 1]], [[0, 40, 41, 58]]]
NESTED = [[[0, 2, 3], [0, 3, 4, 9]], [[0, 1, 1, 4], [0, 2, 2, 5, 6]]]

results = {}
models = {"bag_of_words": FLAT, "text_cnn": FLAT, "tagger": FLAT, "documents": NESTED, "joined": NESTED}
for name, lods in models.items():
    random = np.random.default_rng(0)
    config = inference.Config(f"{sys.argv[1]}/{name}.pdmodel", f"{sys.argv[1]}/{name}.pdiparams")
    config.disable_glog_info()
    config.switch_ir_optim(False)
    predictor = inference.create_predictor(config)
    results[f"{name} names"] = [*predictor.get_input_names(), *predictor.get_output_names()]
    ids = predictor.get_input_handle("ids")
    for number, lod in enumerate(lods):
        ids.reshape([lod[-1][-1], 1])
        ids.set_lod(lod)
        for again in range(2):  # A LoD stays for the next data.
            ids.copy_from_cpu(random.integers(0, 30, (lod[-1][-1], 1)))
            predictor.run()
            for position, key in enumerate(predictor.get_output_names()):
                output, label = (
                    predictor.get_output_handle(key),
                    f"{name} run {number}.{again} output {position}",
                )
                results[label], results[f"{label} LoD"] = output.copy_to_cpu(), json.dumps(output.lod())
np.savez_compressed(sys.argv[2], **results)
