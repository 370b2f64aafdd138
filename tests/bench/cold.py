"""What a hit costs when it starts its own interpreter."""

import os
import resource
import subprocess
import sys

from tests.bench.tools import alternate, ratio, waiting_tasks
from tests.support.harness import REPO, TOKEN


def cgi_hit(new_site):
    """In CPU time, which other work on the machine disturbs less than it does the clock."""
    site = new_site()
    site.tasks(*waiting_tasks(10))
    site.tick()
    request = {"GATEWAY_INTERFACE": "CGI/1.1", "REQUEST_METHOD": "GET", "PATH_INFO": "/tick"}
    request |= {"SERVER_PROTOCOL": "HTTP/1.1", "QUERY_STRING": f"token={TOKEN}"}
    options = {"cwd": site.folder, "env": os.environ | request | {"PYTHONPATH": str(REPO)}}

    def cpu_time(code, expected=b""):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        assert expected in subprocess.check_output([sys.executable, "-c", code], **options)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    took = alternate(
        21,
        hit=lambda: cpu_time("import webcron; webcron.cgi()", b'"idle"'),
        bare=lambda: cpu_time("pass"),
    )
    yield "CPU time of an idle CGI hit / bare start", ratio(took["hit"], took["bare"])
