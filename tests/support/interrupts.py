"""Raises KeyboardInterrupt at each point, in turn, where CPython could deliver a signal's exception."""

import dis
import gc
import itertools
import sys

_LOOP_ENDS = {code for name, code in dis.opmap.items() if "BACKWARD" in name and "NO_INTERRUPT" not in name}


def interrupt_at(point, action):
    """Call `action`, and interrupt it at that point. Gives the exception, or None if it has fewer points.

    The points are the entry to a function, the return from a call into C, and the end of a loop. The
    exception keeps every frame that it passed alive, as an interactive session would.
    """
    seen, raised = itertools.count(), []

    def reach():
        if next(seen) == point:
            raised.append(KeyboardInterrupt())
            raise raised[0]

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code is not interrupt_at.__code__:
            reach()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and frame.f_code.co_code[frame.f_lasti] in _LOOP_ENDS:
            reach()
        return trace

    # Python drops an exception inside a finaliser, so the action may well run to its end.
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    tracer, collects = sys.gettrace(), gc.isenabled()
    gc.disable()
    try:
        sys.settrace(trace)
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        sys.settrace(tracer)
        sys.unraisablehook = hook
        if collects:
            gc.enable()
    return raised[0] if raised else None


def at_every_point(prepare, action, check):
    """For each point: `prepare()` a subject, interrupt `action(subject)` there, and `check(subject)`."""
    for point in itertools.count():
        subject = prepare()
        interrupt = interrupt_at(point, lambda subject=subject: action(subject))
        try:
            check(subject)
        except BaseException as error:
            raise error from interrupt
        if interrupt is None:
            assert point > 2
            return
