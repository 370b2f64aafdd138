"""A trial alert to each "notify" URL."""

from concurrent.futures import ThreadPoolExecutor

from webcron.manage.status import Status
from webcron.settings import Settings
from webcron.store import StoreError


def send_trial_alert(settings: Settings) -> list[tuple[str, bool, str]]:
    """For each URL: its label, whether the alert arrived, and the answer."""
    from webcron.delivery.notify import destinations, send_trial

    state = Status(settings).state
    if not state.options.notify:
        raise StoreError(state.file_error or 'The tasks file has no "notify" URL: add one.')
    with ThreadPoolExecutor(8) as pool:
        return [
            *pool.map(send_trial, destinations(state.options.notify, settings.read_variables()))
        ]
