"""The Flask app."""

from flask import Flask

from webcron.settings import Settings, TasksPath
from webcron.trigger.hit import Trigger
from webcron.web.dashboard import dashboard_app
from webcron.web.routes import Routes


def create_app(tasks: TasksPath = None) -> Flask:
    trigger = Trigger(Settings(tasks))
    app = dashboard_app(trigger)
    app.wsgi_app = Routes(trigger, app.wsgi_app)  # type: ignore[method-assign]
    return app
