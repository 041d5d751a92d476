"""Export models that read a LoD, which needs Paddle 2: `python export_sequences.py FOLDER WORDS WIDTH`.

paddlepaddle 2.6.2 wrote ../fixtures/sequences this way, with 30 words and a width of 4.
"""

import sys
from pathlib import Path

import paddle
from export import drop_call_stacks
from paddle import static
from paddle.static import nn

WORDS, WIDTH = map(int, sys.argv[2:])


def embedded(ids):
    return nn.embedding(ids, [WORDS, WIDTH], padding_idx=0).reshape([-1, WIDTH])


def bag_of_words(ids):
    hidden = nn.fc(paddle.tanh(nn.sequence_pool(embedded(ids), "sum")), WIDTH, activation="tanh")
    return [nn.fc(hidden, 2, activation="softmax")]


def text_cnn(ids):
    vectors = embedded(ids)
    pooled = [nn.sequence_pool(nn.sequence_conv(vectors, WIDTH, size, act="tanh"), "max") for size in (3, 4)]
    return [nn.fc(pooled, 2, activation="softmax")]


def tagger(ids):
    """Its outputs have a LoD, or another one, or none."""
    vectors = embedded(ids)
    weights = nn.sequence_softmax(nn.fc(vectors, 1))
    summary = nn.sequence_pool(vectors * weights, "average", pad_value=0.5)
    padded, lengths = nn.sequence_pad(nn.sequence_reverse(vectors), paddle.full([1], -1.0))
    tags = nn.fc(vectors + nn.sequence_expand(summary, vectors), 3, activation="softmax")
    return [tags, summary, padded, nn.sequence_unpad(padded * 2, lengths - lengths // 2)]


def documents(ids):
    """Documents of sentences of words."""
    sentences = nn.sequence_pool(embedded(ids), "sqrt")
    return [paddle.tanh(sentences), nn.sequence_pool(sentences, "last")]


def joined(ids):
    """Joining rows appends their sequences."""
    vectors = embedded(ids)
    words = paddle.concat([vectors, -vectors, vectors * 2], axis=-2)
    sentences = nn.sequence_pool(paddle.tanh(words), "sum")
    return [words, paddle.concat([sentences, sentences]), paddle.concat([vectors, vectors], axis=1)]


paddle.enable_static()
for model in (bag_of_words, text_cnn, tagger, documents, joined):
    paddle.seed(0)
    main, start, path = static.Program(), static.Program(), Path(sys.argv[1], f"{model.__name__}.pdmodel")
    with static.program_guard(main, start), paddle.utils.unique_name.guard():
        ids = static.data("ids", [None, 1], "int64", lod_level=2 if model in (documents, joined) else 1)
        outputs = model(ids)
        static.Executor().run(start)
        static.save_inference_model(
            str(path.with_suffix("")), [ids], outputs, static.Executor(), program=main
        )
    drop_call_stacks(path)
