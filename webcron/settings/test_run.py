"""Recognising that this process is running an app's tests.

By its call stack. Imported modules would mistake a live app for a test, and variables would
mistake a server that a test has started.
"""

import sys
import threading
from types import FrameType

# A module and a function of each test runner that is on the stack while it loads or runs tests.
_RUNNERS = {
    ("_pytest.config", "main"),
    ("_pytest.config", "_prepareconfig"),
    ("_pytest.main", "wrap_session"),
    ("unittest.main", "__init__"),
    ("unittest.suite", "run"),
    ("unittest.case", "run"),
    ("django.test.runner", "run_tests"),
}


def is_test_run() -> bool:
    if "unittest" not in sys.modules and "_pytest" not in sys.modules:
        return False
    # The main thread too, for a test's live server or thread pool.
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    return _is_under_runner(sys._getframe()) or _is_under_runner(main)


def _is_under_runner(frame: FrameType | None) -> bool:
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _RUNNERS:
        frame = frame.f_back
    return frame is not None
