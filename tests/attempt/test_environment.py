"""Which of the server's variables a task gets."""

from tests.support.harness import program
from tests.support.queues import enqueue, job

SHOW = 'echo "${DB-unset} ${MAIL_HOST-unset} $ONLY_OURS"'


def test_another_projects_env_file_is_not_overridden(site, monkeypatch):
    site.set(DB="ours", ONLY_OURS="kept")
    monkeypatch.setenv("MAIL_HOST", "server")
    site.write("shop/.env", "\ufeffDB=shop\r\n# ONLY_OURS=1\r\nexport MAIL_HOST = 'a'b\r\nPATH=/x")
    site.write("venv/.env/pyvenv.cfg", "")
    (site.write("linked/file", "").parent / ".env").symlink_to(site.folder / ".env")
    rows = [
        ({"cwd": "shop"}, "unset unset kept"),
        ({"cwd": "shop", "env": {"DB": "${DB}"}}, "ours unset kept"),
        ({"cwd": "shop/.."}, "ours server kept"),
        ({"cwd": "linked"}, "ours server kept"),
        ({"command": f'cd "$SITE"/shop && {SHOW} | cat'}, "unset unset kept"),
        ({"command": f"cd .; {SHOW} | cat"}, "ours server kept"),
        ({"cwd": "venv"}, "ours server kept"),
    ]
    entries = site.run_each({"command": f"{SHOW} | cat", **keys} for keys, _ in rows)
    assert [entry.output.strip() for entry in entries] == [shown for _, shown in rows]


def test_a_reused_process_keeps_what_it_loaded_from_its_own_env_file(site):
    site.set(DB="ours")
    site.write("shop/.env", "DB=shop")
    code = "import os, dotenv\ndotenv.load_dotenv('.env')\ndef run(number): print(os.environ['DB'])"
    site.write("shop/job.py", code)
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(job(call="job:run", cwd="shop", reuse_process=True))
    enqueue(site, "job", 2)
    site.tick()
    assert [entry.output for entry in site.history()] == ["shop\n", "shop\n"]


def test_only_the_task_itself_can_set_up_its_bash(site):
    program("bash")
    setup = str(site.write("setup.sh", "set +o pipefail; echo read"))
    site.set(BASH_ENV=setup, SHELLOPTS="errexit")
    line = "false; echo on; false | true"
    entries = site.run_each([{"command": line}, {"command": line, "env": {"BASH_ENV": setup}}])
    assert [entry.outcome for entry in entries] == ["failed", "failed"]
    assert [entry.output for entry in entries] == ["on\n", "read\non\n"]
