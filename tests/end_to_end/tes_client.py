"""Drives a site with the py-tes client. The arguments are its URL, its token and a shared folder."""

import pathlib
import sys

import requests
import tes

url, token, share = sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])
client = tes.HTTPClient(url, token=token, timeout=30)
assert "gpus" in client.get_service_info().tes_resources_backend_parameters


def task(name: str, *scripts: str, **more: object) -> str:
    executors = [tes.Executor(image="alpine", command=["sh", "-c", line]) for line in scripts]
    return str(client.create_task(tes.Task(name=name, executors=executors, **more)))


(share / "in put").write_text("from a file\n")
files = task(
    "files",
    "cat '/data/in put' /tmp/note > /vol/both; echo $CUDA_VISIBLE_DEVICES",
    "cp /vol/both /out/a.txt; touch /out/b.txt /out/c.log; wc -l < /vol/both > /tmp/count",
    inputs=[
        tes.Input(url=(share / "in put").as_uri(), path="/data/in put"),
        tes.Input(content="it's $HOME\n", path="/tmp/note"),
    ],
    outputs=[
        tes.Output(url=f"{share}/results", path="/out/*.txt", path_prefix="/out/"),
        tes.Output(url=f"file://{share}/count", path="/tmp/count"),
    ],
    volumes=["/vol"],
    tags={"kind": "files"},
    resources=tes.Resources(backend_parameters={"where": "gpu is T4", "gpus": "1", "x": "y"}),
)
fails, sleeps = task("fails", "echo no >&2; exit 3", "true"), task("sleeps", "sleep 600")
client.cancel_task(sleeps)
states = [client.wait(each, timeout=60).state for each in (files, fails, sleeps)]
assert states == ["COMPLETE", "EXECUTOR_ERROR", "CANCELED"], client.get_task(files, "FULL")
assert (share / "results/a.txt").read_text() == "from a file\nit's $HOME\n"
assert sorted(path.name for path in (share / "results").iterdir()) == ["a.txt", "b.txt"]
assert (share / "count").read_text() == "2\n"

full, basic = client.get_task(files, "FULL"), client.get_task(files, "BASIC")
assert [log.stdout for log in full.logs[0].logs] == ["0\n", ""] and len(full.logs[0].outputs) == 3
assert full.logs[0].metadata["site"] == "gpu" and '"x"' in full.logs[0].system_logs[0]
assert basic.logs[0].logs[0].stdout is None and basic.inputs[1].content is None
logs = client.get_task(fails, "FULL").logs[0].logs
assert [(log.exit_code, log.stderr) for log in logs] == [(3, "no\n")]

first = client.list_tasks(page_size=2)
second = client.list_tasks(page_size=2, page_token=first.next_page_token)
assert [each.id for each in first.tasks + second.tasks] == [files, fails, sleeps]
assert second.next_page_token is None and first.tasks[0].name is None

(share / "link").symlink_to(share.parent)
outside = [f"{share.parent}/sites", f"file://{share}/../sites", f"{share}/link/sites", f"{share}/link"]
for place in [*outside, "http://127.0.0.1:1/"]:
    try:
        task("outside", "true", inputs=[tes.Input(url=place, path="/x")])
    except requests.RequestException as error:
        assert "400" in str(error), error
    else:
        raise AssertionError(place)
escape = task("escape", "echo > /o/x", outputs=[tes.Output(url=f"{share}/link/x", path="/o/x")])
assert client.wait(escape, timeout=60).state == "SYSTEM_ERROR" and not (share.parent / "x").exists()

(share / "kept").write_text("kept")
unmade = task("unmade", "true", outputs=[tes.Output(url=f"{share}/kept", path="/top.txt")])
assert client.wait(unmade, timeout=60).state == "SYSTEM_ERROR" and (share / "kept").read_text()
step = tes.Executor(image="x", command=["pwd"], workdir="/work", stderr="/dev/null")
elsewhere = client.create_task(tes.Task(executors=[step]))
assert client.wait(elsewhere, timeout=60).state == "COMPLETE", client.get_task(elsewhere, "FULL")
