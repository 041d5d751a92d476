"""The one CUDA kernel of our own: a strided copy or fill. The driver compiles it for the card in use."""

import math
import struct
from typing import NamedTuple

NAME = b"tensorbind_walk"
THREADS_PER_BLOCK = 256
_MOST_BLOCKS = 4096
# Axes of one element are dropped beforehand, so 48 of them would be far more words than any GPU holds.
_MOST_AXES = 48
_ARGUMENT = struct.Struct(f"<{5 + 3 * _MOST_AXES}q")

# The argument is: target, source (0 to fill with zeros), word count, word size, number of axes, and then
# each axis's size, target stride and source stride, innermost first. Each thread moves every n-th word.
PTX = f"""
.version 6.3
.target sm_75
.address_size 64

.visible .entry {NAME.decode()}(.param .align 8 .b8 walk[{_ARGUMENT.size}])
{{
    .reg .pred %p, %reads;
    .reg .b32 %block, %blocks, %threads, %thread;
    .reg .b64 %target, %source, %count, %word, %axes, %first, %end, %axis, %index, %step;
    .reg .b64 %to, %from, %rest, %size, %outer, %position, %stride, %low, %high;

    ld.param.u64 %target, [walk];
    ld.param.u64 %source, [walk+8];
    ld.param.u64 %count, [walk+16];
    ld.param.u64 %word, [walk+24];
    ld.param.u64 %axes, [walk+32];
    mov.u64 %first, walk;
    add.s64 %first, %first, 40;
    mad.lo.s64 %end, %axes, 24, %first;
    setp.ne.u64 %reads, %source, 0;
    mov.u32 %block, %ctaid.x;
    mov.u32 %blocks, %nctaid.x;
    mov.u32 %threads, %ntid.x;
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %index, %thread;
    mad.wide.u32 %index, %block, %threads, %index;
    mul.wide.u32 %step, %blocks, %threads;
    mov.u64 %low, 0;
    mov.u64 %high, 0;
NEXT_WORD:
    setp.ge.u64 %p, %index, %count;
    @%p ret;
    mov.u64 %to, %target;
    mov.u64 %from, %source;
    mov.u64 %rest, %index;
    mov.u64 %axis, %first;
    add.s64 %index, %index, %step;
NEXT_AXIS:
    ld.param.u64 %size, [%axis];
    div.u64 %outer, %rest, %size;
    mul.lo.s64 %position, %outer, %size;
    sub.s64 %position, %rest, %position;
    mov.u64 %rest, %outer;
    ld.param.u64 %stride, [%axis+8];
    mad.lo.s64 %to, %position, %stride, %to;
    ld.param.u64 %stride, [%axis+16];
    mad.lo.s64 %from, %position, %stride, %from;
    add.s64 %axis, %axis, 24;
    setp.lt.u64 %p, %axis, %end;
    @%p bra NEXT_AXIS;
    setp.eq.u64 %p, %word, 16;
    @%p bra WORD_16;
    setp.eq.u64 %p, %word, 8;
    @%p bra WORD_8;
    setp.eq.u64 %p, %word, 4;
    @%p bra WORD_4;
    setp.eq.u64 %p, %word, 2;
    @%p bra WORD_2;
    @%reads ld.u8 %low, [%from];
    st.u8 [%to], %low;
    bra NEXT_WORD;
WORD_2:
    @%reads ld.u16 %low, [%from];
    st.u16 [%to], %low;
    bra NEXT_WORD;
WORD_4:
    @%reads ld.u32 %low, [%from];
    st.u32 [%to], %low;
    bra NEXT_WORD;
WORD_8:
    @%reads ld.u64 %low, [%from];
    st.u64 [%to], %low;
    bra NEXT_WORD;
WORD_16:
    @%reads ld.v2.u64 {{%low, %high}}, [%from];
    st.v2.u64 [%to], {{%low, %high}};
    bra NEXT_WORD;
}}
"""


class Walk(NamedTuple):
    """A strided copy: words of `word` bytes along axes of `sizes`, outermost first. Strides count bytes."""

    word: int
    sizes: tuple[int, ...]
    target_strides: tuple[int, ...]
    source_strides: tuple[int, ...]


def argument(target: int, source: int | None, walk: Walk) -> bytes:
    """The kernel's one parameter. `walk` has at least one axis."""
    axes = list(zip(walk.sizes, walk.target_strides, walk.source_strides, strict=True))
    unused = [(0, 0, 0)] * (_MOST_AXES - len(axes))
    fields = (field for axis in axes[::-1] + unused for field in axis)
    return _ARGUMENT.pack(target, source or 0, math.prod(walk.sizes), walk.word, len(axes), *fields)


def block_count(walk: Walk) -> int:
    return min(_MOST_BLOCKS, -(-math.prod(walk.sizes) // THREADS_PER_BLOCK))
