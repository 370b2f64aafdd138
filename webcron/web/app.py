"""The Flask app."""

from flask import Flask

from webcron.dispatch.dispatcher import Dispatcher
from webcron.settings import Settings, TasksPath
from webcron.web.dashboard import dashboard_app
from webcron.web.routes import Routes


def create_app(tasks: TasksPath = None) -> Flask:
    dispatcher = Dispatcher(Settings(tasks))
    app = dashboard_app(dispatcher.settings)
    app.wsgi_app = Routes(dispatcher, app.wsgi_app)  # type: ignore[method-assign]
    return app
