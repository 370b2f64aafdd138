"""The Flask app."""

from flask import Flask

from webcron.settings import Settings, TasksPath
from webcron.web.routes import Routes


def create_app(tasks: TasksPath = None) -> Flask:
    app = Flask(__name__)
    app.wsgi_app = Routes(Settings(tasks), app.wsgi_app)  # type: ignore[method-assign]
    return app
