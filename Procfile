web: gunicorn --config python:webcron.web.gunicorn_config wsgi:app
