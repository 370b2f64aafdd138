"""What a WSGI server loads: `app` for gunicorn, `application` for Passenger and mod_wsgi."""

import os
from pathlib import Path

from webcron import create_app

app = application = create_app(
    tasks=os.environ.get("WEBCRON_TASKS") or Path(__file__).with_name("tasks.json")
)
