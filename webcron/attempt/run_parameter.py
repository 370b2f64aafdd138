"""A function's `run` parameter, in the task's own process: loading it, and saving its changes."""

import json
import threading
import time
from collections.abc import Callable
from datetime import datetime
from zoneinfo import ZoneInfo

from webcron.api import Run
from webcron.attempt.messages import Answer, ChildMessage, Job, TaskError, failed
from webcron.core.task import Task
from webcron.store.user_state import check_json, check_size, to_json


class RunParameter:
    def __init__(self, task: Task, job: Job) -> None:
        zone = ZoneInfo(task.timezone)  # Also for UTC, because a function may read its `key`.
        saved, running, success = ChildMessage(wants_saved=True).send(), job.claim, job.last_success
        self._state, self._shared = saved.user_state, saved.shared  # As last saved.
        self._mutex = threading.RLock()  # All threads share one channel to the runner.
        self.run = Run(
            name=task.name,
            slot=datetime.fromtimestamp(running.slot, zone),
            attempt=running.attempt,
            last_success=datetime.fromtimestamp(success, zone) if success else None,
            state=json.loads(self._state),
            shared=json.loads(self._shared),
            _deadline=time.monotonic() + running.deadline - time.time(),
            _save=self._save,
        )

    def report(self, message: ChildMessage, send: Callable[[ChildMessage], Answer]) -> Answer:
        """Send the runner the attempt's last message, with the last changes."""
        try:
            return self._save(self.run, message, send)
        except TaskError as error:
            result = message.result or failed("")
            causes = "; ".join(filter(None, dict.fromkeys([result.message, str(error)])))
            with self._mutex:
                return send(ChildMessage(message.result and failed(causes, gave_up=result.gave_up)))

    def _save(
        self,
        run: Run,
        message: ChildMessage | None = None,
        send: Callable[[ChildMessage], Answer] = ChildMessage.send,
    ) -> Answer:
        with self._mutex:
            state, shared = _to_json("run.state", run.state), _to_json("run.shared", run.shared)
            message = message or ChildMessage()
            message.user_state = None if state == self._state else state
            if shared != self._shared:
                old, new = json.loads(self._shared), json.loads(shared)
                changed = {k: v for k, v in new.items() if k not in old or repr(v) != repr(old[k])}
                message.shared_changed = to_json(changed)
                message.shared_removed = [key for key in old if key not in new]
            answer = send(message)
            self._state, self._shared = state, shared
            return answer


def _to_json(label: str, value: object) -> str:
    try:
        if not isinstance(value, dict):
            raise ValueError("it must be a dict")
        text = check_json(value)
    except ValueError as error:
        raise TaskError(f"{label} is not JSON, so the last saved state stays: {error}") from None
    try:
        return check_size(label, text)
    except ValueError as error:
        raise TaskError(str(error)) from None
