"""The site's address, as requests reveal it. Alerts have it in their title and link."""

import re

from webcron.core.request_state import RequestState

_LOOPBACK = r"(?i)((.*\.)?localhost\.?|127\.[\d.]+|0\.0\.0\.0|\[(::1?|::ffff:127\.[\d.]+)\])(:\d+)?"


def public_host(address: str) -> str:
    """Empty for a loopback name, which says nothing about the site."""
    host = address.partition("://")[2].partition("/")[0]
    return "" if re.fullmatch(_LOOPBACK, host) else host


def note_hit(requests: RequestState, address: str) -> None:
    """Only the first counts, so that a leaked token can't send the owner to another site."""
    if address and not requests.host and (host := public_host(address)):
        requests.host, requests.address = host, requests.address or address


def note_login(requests: RequestState, address: str) -> None:
    requests.address = address or requests.address
    requests.host = public_host(address) or requests.host
